package flow

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
)

// A Kind is a kind of finding. docs/debugging.md says what to do about each.
type Kind string

// The kinds.
const (
	NeverAnswered    Kind = "never_answered"
	PortClosed       Kind = "port_closed"
	Unreachable      Kind = "unreachable"
	RepliesLost      Kind = "replies_lost"
	OneWay           Kind = "one_way"
	Refused          Kind = "refused"
	TLSUnfinished    Kind = "tls_unfinished"
	Restarted        Kind = "restarted"
	Silence          Kind = "silence"
	StoppedAnswering Kind = "stopped_answering"
	CreditStall      Kind = "credit_stall"
	ReceiveStall     Kind = "receive_stall"
	ReaderStall      Kind = "reader_stall"
	SlowCall         Kind = "slow_call"
	CallFailed       Kind = "call_failed"
	Rejected         Kind = "rejected"
	MTU              Kind = "mtu"
	Loss             Kind = "loss"
	ECN              Kind = "ecn"
	ClocksDiffer     Kind = "clocks_differ"
	Reordering       Kind = "reordering"
	Duplication      Kind = "duplication"
	Resends          Kind = "resends"
	WindowClosed     Kind = "window_closed"
	StaleSegments    Kind = "stale_segments"
)

// A Finding is something that went wrong in a flow.
type Finding struct {
	Kind Kind   `json:"kind"`
	Text string `json:"text"`
	// At is when it happened, since the capture began, and For is how long it
	// lasted. A finding about the whole flow is at the flow's start.
	At  Seconds `json:"at_s"`
	For Seconds `json:"duration_s,omitempty"`
}

// A healthy flow has a little of everything. These say how much is a finding.
const (
	minStall    = 100 * time.Millisecond
	minEvents   = 3
	minShare    = 0.005
	minResends  = 10 // libfabric's timer fires early even when nothing is lost
	resendShare = 0.05
)

// judge adds the flow's findings to its report, given the time of the capture's last frame.
func (f *flow) judge(end time.Duration) {
	for _, s := range f.sides {
		s.answers(end)
		s.icmp()
		s.unheard()
		s.stalls()
		s.calls()
		s.events()
		s.network(s.mtu())
	}
	// The alert that ends a TLS handshake is encrypted, so the capture cannot tell why.
	if a, b := f.sides[0], f.sides[1]; f.tls.count > 0 && len(a.streams)+len(b.streams) == 0 {
		a.find(TLSUnfinished, f.tls.first, 0, "the session never opened: the TLS handshake began at %s and did not finish. Unless packets were lost or the capture ended first, one end turned down the other's certificate, and its error or log says why",
			clock(f.tls.first))
	}
	if mixed, ok := f.mixedUp(); ok {
		f.Findings = append(slices.DeleteFunc(f.Findings, func(f Finding) bool { return slices.Contains(needOrder, f.Kind) }), mixed)
	}
	slices.SortStableFunc(f.Findings, func(a, b Finding) int { return cmp.Compare(a.At, b.At) })
}

func (s *side) find(kind Kind, at, d time.Duration, format string, args ...any) {
	s.flow.Findings = append(s.flow.Findings, Finding{Kind: kind, Text: fmt.Sprintf(format, args...), At: Seconds(at), For: Seconds(d)})
}

// when returns a remark if it applies, and otherwise "".
func when(applies bool, remark string) string {
	if applies {
		return remark
	}
	return ""
}

// clock spells a time since the capture began.
func clock(at time.Duration) string {
	switch {
	case at == 0:
		return "0 s"
	case at.Abs() >= 10*time.Second:
		return fmt.Sprintf("%.1f s", at.Seconds())
	}
	return decode.Duration(at)
}

// again returns a remark on how often the incident happened, or "" if that adds nothing.
func (in incident) again() string {
	switch {
	case in.count == 1:
		return ""
	case in.total == 0:
		return fmt.Sprintf(" (%d times in all)", in.count)
	case in.total-in.longest < in.longest/10:
		return ""
	}
	return fmt.Sprintf(" (the longest of %d times, %s in all)", in.count, decode.Duration(in.total))
}

// answers finds a peer that does not answer.
func (s *side) answers(end time.Duration) {
	first, w := s.flow.start, s.wait
	ignored, span := s.ignored(w.latest), s.flow.end-first
	switch tried := decode.Count(s.Packets, "packet"); {
	case s.peer.Packets > 0:
	case s.openings == s.Packets && (s.Packets > 1 || end-first > time.Second), ignored && 2*s.Resends >= s.Packets:
		advice := fmt.Sprintf(": check the address, the port, any firewall, and that both ends use the %s wire", s.flow.Wire)
		// An ICMP error has a finding of its own, with the cause.
		s.find(NeverAnswered, first, span, "%v never answered %s in %s%s", s.To, tried, decode.Duration(max(span, end-first)), when(!s.bouncedDuring(first, end), advice))
		return
	default:
		if s.Packets >= minEvents {
			s.find(OneWay, first, 0, "nothing from %v is in the capture: it never answered, or only one direction was captured", s.To)
		}
		return
	}
	if in := s.incidents[Silence]; in.count > 0 {
		guess := when(!s.bouncedDuring(in.at, in.at+in.longest), ": it was paused, or the path was down")
		s.find(Silence, in.at, in.longest, "%v answered nothing for %s at %s%s%s", s.To, decode.Duration(in.longest), clock(in.at), in.again(), guess)
	}
	// With no answer to the end, enough tries make a shorter silence count.
	if ignored || w.count >= 2*minAttempts && s.waited(w.latest, minStall) {
		s.unansweredToTheEnd(end)
	}
}

// unansweredToTheEnd tells a peer that has gone from one that cannot hear.
func (s *side) unansweredToTheEnd(end time.Duration) {
	w, hint := s.wait, ""
	if n := len(s.streams); n > 0 {
		if theirs := s.streams[n-1].partner; theirs != nil && s.waited(theirs.last, minSilence) {
			if !s.peer.needless.persistent() { // or else the peer has this finding already
				s.find(RepliesLost, w.first, w.span(), "packets from %v do not reach %v, which goes on sending but has acknowledged none of %d tries since %s. %s",
					s.From, s.To, w.count, clock(w.first), routeAdvice)
			}
			return
		}
	}
	if p := s.stuck(); p != nil && !s.bouncedDuring(w.first, end) {
		hint = fmt.Sprintf("; no packet of %d bytes has ever been acknowledged, so check the path's MTU too", p.size)
	}
	s.find(StoppedAnswering, w.first, w.span(), "%v stopped answering at %s, and ignored %d tries over %s%s",
		s.To, clock(w.first), w.count, decode.Duration(w.span()), hint)
}

const routeAdvice = "They are dropped past the capture point, so check the route in that direction, and any firewall on it"

// unheard finds answers that are in the capture, and that the side never acts on.
func (s *side) unheard() {
	r, what := s.opening.repeats, "the same opening"
	if !r.persistent() {
		r, what = s.needless, "data"
	}
	if r.persistent() {
		s.find(RepliesLost, r.first, r.span(), "replies do not reach %v: it repeated %s %d times over %s, though %v had answered. %s",
			s.From, what, r.count, decode.Duration(r.span()), s.To, routeAdvice)
	}
}

// stalls finds a receiver that holds its sender back.
func (s *side) stalls() {
	if s.fabric != nil {
		s.note(WindowClosed, s.fabric.window.end(s.flow.end, true))
		s.note(CreditStall, s.fabric.busy.end(s.flow.end, true))
	}
	for _, k := range [...]struct {
		kind              Kind
		what, never, hint string
	}{
		{CreditStall, "credit", ", which never came", "is not receiving its messages as fast as they come"},
		{ReceiveStall, "a receive", ", which never came", "had not posted one that matches a large message"},
		{WindowClosed, "the window to open", ", which it never did", "refused an operation, for a bad key, range or right, or for want of room"},
	} {
		in := s.incidents[k.kind]
		if in.count == 0 || !in.isLong(s.flow.end-s.flow.start) && k.kind != WindowClosed {
			continue
		}
		s.find(k.kind, in.at, in.longest, "%v stalled %s waiting for %s at %s%s%s: %v %s",
			s.From, decode.Duration(in.longest), k.what, clock(in.at), when(in.open, k.never), in.again(), s.To, k.hint)
	}
	for _, in := range s.readerStalls {
		hint := "was not reading as fast as the bytes came"
		if in.open {
			hint = "never read on"
		}
		s.find(ReaderStall, in.at, in.longest, "%v stalled %s waiting for the reader of %s at %s%s: %v %s",
			s.From, decode.Duration(in.longest), in.detail, clock(in.at), in.again(), s.To, hint)
	}
}

// events finds what the side did at a moment.
func (s *side) events() {
	if in := s.incidents[Refused]; in.count > 0 {
		s.find(Refused, in.at, 0, "%v refused the session at %s%s: %s", s.From, clock(in.at), in.again(), in.detail)
	}
	if in := s.incidents[Restarted]; in.count > 0 {
		s.find(Restarted, in.at, 0, "%v restarted at %s%s: %s", s.From, clock(in.at), in.again(), in.detail)
	}
	if in := s.incidents[Rejected]; in.count > 0 {
		s.find(Rejected, in.at, 0, "%v rejected %s, the first at %s: %s", s.From, decode.Count(in.count, "operation"), clock(in.at), in.detail)
	}
	if in := s.incidents[StaleSegments]; in.count > 0 {
		s.find(StaleSegments, in.at, 0, "%v sent an atomic that claims several segments at %s%s: this fault in libfabric skips sequence numbers, and hangs or crashes a libfabric peer",
			s.From, clock(in.at), in.again())
	}
}

// network finds packets that are lost, marked, reordered or duplicated. It leaves
// out as many losses as were oversize, since those have their own finding.
func (s *side) network(oversize uint64) {
	first, total := s.flow.start, s.Packets+s.lostBefore+s.gaps
	many := func(n uint64) bool { return n >= minEvents && float64(n) >= minShare*float64(total) }
	share := func(n uint64) string {
		return fmt.Sprintf("%d of %d packets to %v (%.1f%%)", n, total, s.To, 100*float64(n)/float64(total))
	}
	before, past := s.lostBefore, s.lostPast-min(oversize, s.lostPast)
	switch {
	case s.fabric != nil:
		if s.Resends >= minResends && float64(s.Resends) >= resendShare*float64(total) {
			s.find(Resends, first, 0, "%s were resends: on this wire one loss, or an ack that is a millisecond late, can repeat a whole window", share(s.Resends))
		}
	case (s.Opaque > 0 || s.acksHidden > s.acksRead) && many(s.gaps) && s.gaps > before+past:
		s.find(Loss, first, 0, "%s are missing: they were lost before the capture point, or the capture missed them", share(s.gaps))
	case !s.LossUnknown && many(before+past) && s.Resends+s.Opaque > 0:
		where := fmt.Sprintf("%d before the capture point and %d past it", before, past)
		if before == 0 {
			where = "past the capture point (on the path, or in the receiver's socket buffer)"
		} else if past == 0 {
			where = "before the capture point"
		}
		if s.flow.copied {
			where = strings.Replace(where, "the capture point", "the first capture point", 1)
		}
		s.find(Loss, first, 0, "%s were lost, %s", share(before+past), where)
	case s.LossUnknown && s.acksHidden > 0 && many(s.Resends):
		s.find(Resends, first, 0, "%s were resends, which usually means loss; the snap length cut the acks that would tell, so capture with -s 256 or more", share(s.Resends))
	}
	if many(s.Marked) {
		s.find(ECN, first, 0, "%s were marked by ECN: a router or switch on the way says that it is congested", share(s.Marked))
	}
	if many(s.Reordered) {
		s.find(Reordering, first, 0, "%s arrived out of order", share(s.Reordered))
	}
	if many(s.Duplicates) {
		s.find(Duplication, first, 0, "%s were duplicated by the network", share(s.Duplicates))
	}
}
