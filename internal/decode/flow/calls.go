package flow

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/container"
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
	// A frameReader keeps bytes that it cannot use yet up to so far ahead, and all readers so many.
	maxAhead, maxHeldBytes = 1 << 20, 8 << 20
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
	next uint64                     // where the next frame starts
	held []byte                     // from there on
	have container.RangeSet[uint64] // the offsets that segments have filled
}

// read takes a segment, and calls found for each frame that it can then read the start of.
func (r *frameReader) read(f *wire.Segment, hasRoom bool, found func(callwire.Kind, []byte)) {
	from, end := max(f.Offset, r.next), f.Offset+uint64(len(f.Data))
	if from >= end || from > r.next && (!hasRoom || end-r.next > maxAhead || len(r.have) >= maxRanges) {
		return
	}
	r.held = append(r.held, make([]byte, max(int(end-r.next)-len(r.held), 0))...)
	copy(r.held[from-r.next:], f.Data[from-f.Offset:])
	r.have.Add(from, end)
	before := r.next
	for r.have.Contains(r.next) {
		b := r.held[:r.have[0].Hi-r.next]
		kind, size, start, _ := callwire.ParseHead(b)
		if start == 0 || kind != callwire.KindMessage && uint64(len(b)-start) < min(size, frameStart) {
			break
		}
		found(kind, b[start:][:min(size, uint64(len(b)-start))])
		length := uint64(start) + min(size, wire.MaxInt)
		r.next, r.held = r.next+length, r.held[min(length, uint64(len(r.held))):]
		r.have.Remove(0, r.next)
	}
	if r.next > before {
		r.held = bytes.Clone(r.held) // This frees what has been read.
	}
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
	frames := &p.halves[f.ID&1].frames
	others := a.heldBytes - len(frames.held)
	frames.read(f, a.heldBytes < maxHeldBytes, func(kind callwire.Kind, payload []byte) {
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
	a.heldBytes = others + len(frames.held)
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
