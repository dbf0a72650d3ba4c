package flow

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

const (
	// maxMethods bounds the methods of one caller. Further ones count as otherMethods.
	maxMethods   = 64
	otherMethods = "(other)"
	// A server is slow if it takes this long between a request and the start of its answer.
	minSlowCall = 250 * time.Millisecond
	// A frameReader keeps so many segments that it cannot use yet, and all readers so many bytes.
	maxHeld, maxHeldBytes = 256, 8 << 20
	// frameStart covers the method of an open frame, and the code and text of a status.
	frameStart = callwire.MaxText + 2*callwire.MaxHead
)

// A Method sums up the calls that one end made under one name.
type Method struct {
	Name       string `json:"method"`
	Calls      uint64 `json:"calls"`
	Failed     uint64 `json:"failed"`
	Canceled   uint64 `json:"canceled"`
	Unfinished uint64 `json:"unfinished"` // the capture does not show their end
	// The others took this long, from their first bytes to their outcome.
	Median Micros `json:"p50_us"`
	Max    Micros `json:"max_us"`

	times        histogram
	slow, failed incident
}

// A call is what is known of a pipe that has an open frame.
type call struct {
	named, streaming bool
	method           string
	outcome          string // empty until it has ended
	asked, answered  time.Duration
	hasAnswer        bool
}

const canceled = "canceled"

// A frameReader finds the frames of a call in one direction, whatever the order of their segments.
type frameReader struct {
	next uint64         // where the next frame starts
	held []wire.Segment // those that reach beyond it, by offset
}

// read takes a segment, and calls found for each frame that it can then read the start of.
func (r *frameReader) read(f *wire.Segment, heldBytes *int, found func(callwire.Kind, []byte)) {
	if f.Offset+uint64(len(f.Data)) <= r.next || f.Offset > r.next && (len(r.held) >= maxHeld || *heldBytes >= maxHeldBytes) {
		return
	}
	at, repeat := slices.BinarySearchFunc(r.held, f.Offset, func(s wire.Segment, offset uint64) int { return cmp.Compare(s.Offset, offset) })
	if repeat && len(f.Data) <= len(r.held[at].Data) || len(r.held) >= 2*maxHeld {
		return
	}
	r.held = slices.Insert(r.held, at, wire.Segment{Offset: f.Offset, Data: bytes.Clone(f.Data)})
	*heldBytes += len(f.Data)
	for {
		b := r.peek()
		kind, size, start, _ := callwire.ParseHead(b)
		if start == 0 || kind != callwire.KindMessage && uint64(len(b)-start) < min(size, frameStart) {
			return
		}
		found(kind, b[start:][:min(size, uint64(len(b)-start))])
		r.next += uint64(start) + min(size, wire.MaxInt)
		for len(r.held) > 0 && r.held[0].Offset+uint64(len(r.held[0].Data)) <= r.next {
			*heldBytes -= len(r.held[0].Data)
			r.held = slices.Delete(r.held, 0, 1)
		}
	}
}

// peek returns the bytes from next on, up to a gap or to enough for any frame.
func (r *frameReader) peek() (b []byte) {
	for _, s := range r.held {
		at := r.next + uint64(len(b))
		if s.Offset > at || len(b) >= callwire.MaxHead+frameStart {
			break
		}
		if rest := s.Data[min(at-s.Offset, uint64(len(s.Data))):]; b == nil {
			b = slices.Clip(rest)
		} else {
			b = append(b, rest...)
		}
	}
	return b
}

func (r *frameReader) release(heldBytes *int) {
	for _, s := range r.held {
		*heldBytes -= len(s.Data)
	}
	r.held = nil
}

func (a *Analyzer) callSegment(p *pipe, f *wire.Segment, now time.Duration) {
	c, fromCaller := &p.call, f.ID.OpenedBySender()
	switch {
	case c.hasAnswer:
	case fromCaller:
		c.asked = now
	case f.Resend: // The time since the request is the network's.
		c.hasAnswer, c.answered = true, c.asked
	default:
		c.hasAnswer, c.answered = true, now
	}
	if fromCaller && c.named {
		return
	}
	p.halves[f.ID&1].frames.read(f, &a.heldBytes, func(kind callwire.Kind, payload []byte) {
		// A long frame is cut short here, but its first fields are set all the same.
		switch {
		case fromCaller && kind == callwire.KindOpen && !c.named:
			var open callwire.Open
			_ = open.Parse(payload)
			c.named, c.streaming, c.method = open.Method != nil, open.AwaitsAccept, string(open.Method)
		case !fromCaller && kind == callwire.KindStatus && len(payload) > 0:
			var status callwire.Status
			_ = status.Parse(payload)
			c.outcome = cmp.Or(c.outcome, decode.DescribeStatus(&status))
		}
	})
}

// abort takes a status by which either side resets the pipe.
func (c *call) abort(f *wire.StreamStatus, now time.Duration) {
	if !c.hasAnswer {
		c.hasAnswer, c.answered = true, now
	}
	switch {
	case c.outcome != "":
	case f.ID.OpenedBySender() && f.Label == callwire.LabelExpired:
		c.outcome = "the caller's deadline passed"
	case f.ID.OpenedBySender():
		c.outcome = canceled
	case f.Code != wire.CloseReset: // A server that resets has written its status first.
		c.outcome = "refused (" + f.Code.String() + ")"
	}
}

// method returns the figures for a name, which it starts if need be.
func (s *side) method(name string) *Method {
	if i := slices.IndexFunc(s.Methods, func(m *Method) bool { return m.Name == name }); i >= 0 {
		return s.Methods[i]
	}
	if len(s.Methods) >= min(s.limit.entries, maxMethods) && name != otherMethods {
		return s.method(otherMethods)
	}
	s.Methods = append(s.Methods, &Method{Name: name})
	return s.Methods[len(s.Methods)-1]
}

func (p *pipe) countCall(now time.Duration, whole bool) {
	s := p.opener.side
	m := s.method(p.method)
	m.Calls++
	switch p.outcome {
	case "":
		m.Unfinished++
	case canceled:
		m.Canceled++
	case callwire.OK.String():
	default:
		m.Failed++
		m.failed = m.failed.plus(once(p.first, p.outcome))
	}
	if p.outcome != "" {
		m.times.add(max(now-p.first, 0))
	}
	if !p.hasAnswer && whole {
		p.answered = now
	}
	if took := p.answered - p.asked - s.rtt.min; took >= minSlowCall && !p.streaming && p.halves[0].ended {
		m.slow = m.slow.plus(lasting(p.asked, p.asked+took, !p.hasAnswer))
	}
}

// sortMethods completes the side's methods, and puts the slowest first.
func (s *side) sortMethods() {
	for _, m := range s.Methods {
		m.Median, m.Max = Micros(m.times.quantile(0.5)), Micros(m.times.max)
	}
	slices.SortFunc(s.Methods, func(a, b *Method) int {
		return cmp.Or(cmp.Compare(b.Max, a.Max), cmp.Compare(a.Name, b.Name))
	})
}

// calls finds the methods that were slow or failed.
func (s *side) calls() {
	for _, m := range s.Methods {
		if in := &m.slow; in.count > 0 {
			s.find(SlowCall, in.at, in.longest, "a call of %+q waited %s for %v at %s%s%s",
				m.Name, decode.Duration(in.longest), s.To, clock(in.at), when(in.open, ", and no answer came"), in.again())
		}
		if in := &m.failed; m.Failed > 0 {
			s.find(CallFailed, in.at, 0, "%d of %s of %+q to %v did not succeed, the first at %s: %s",
				m.Failed, decode.Count(m.Calls, "call"), m.Name, s.To, clock(in.at), in.detail)
		}
	}
}
