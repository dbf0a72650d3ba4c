package flow

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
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
	Kind Kind
	Text string
	// At is when it happened, since the capture began, and For is how long it
	// lasted. A finding about the whole flow is at the flow's start.
	At, For time.Duration
}

// A healthy flow has a little of everything. These say how much is a finding.
const (
	minStall    = 100 * time.Millisecond
	minEvents   = 3
	minShare    = 0.005
	minResends  = 10 // libfabric's timer fires early even when nothing is lost
	resendShare = 0.05
)

// A judge collects the findings about one sender.
type judge struct {
	*side
	found []Finding
}

func (f *flow) findings(end time.Duration) []Finding {
	var all []Finding
	for _, s := range f.sides {
		j := judge{side: s}
		j.answers(end)
		j.icmp()
		j.unheard()
		j.stalls()
		j.calls()
		j.events()
		j.network(j.mtu())
		all = append(all, j.found...)
	}
	all = append(all, f.unfinishedTLS()...)
	if mixed, ok := f.mixedUp(); ok {
		all = append(slices.DeleteFunc(all, func(f Finding) bool { return f.Kind.needsOrder() }), mixed)
	}
	slices.SortStableFunc(all, func(a, b Finding) int { return cmp.Compare(a.At, b.At) })
	return all
}

// unfinishedTLS finds a TLS handshake that no session followed. The alert that
// ends one is encrypted, so the capture cannot tell why.
func (f *flow) unfinishedTLS() []Finding {
	var first *side
	for _, s := range f.sides {
		if len(s.streams) > 0 {
			return nil
		}
		if s.tlsPackets > 0 && (first == nil || s.tlsAt < first.tlsAt) {
			first = s
		}
	}
	if first == nil {
		return nil
	}
	j := judge{side: first}
	j.add(TLSUnfinished, first.tlsAt, 0, "the session never opened: the TLS handshake began at %s and did not finish. Unless packets were lost or the capture ended first, one end turned down the other's certificate, and its error or log says why",
		clock(first.tlsAt))
	return j.found
}

func (j *judge) add(kind Kind, at, d time.Duration, format string, args ...any) {
	j.found = append(j.found, Finding{Kind: kind, Text: fmt.Sprintf(format, args...), At: at, For: d})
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
func (in *incident) again() string {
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
func (j *judge) answers(end time.Duration) {
	first, w := j.flow.first, j.wait
	ignored, span := j.ignored(w.latest), j.flow.last-first
	switch tried := decode.Count(j.Packets, "packet"); {
	case j.peer.Packets > 0:
	case j.openings == j.Packets && (j.Packets > 1 || end-first > time.Second), ignored && 2*j.Resends >= j.Packets:
		advice := fmt.Sprintf(": check the address, the port, any firewall, and that both ends use the %s wire", j.flow.wire)
		if j.bouncedDuring(first, end) {
			advice = "" // the ICMP error has a finding of its own, with the cause
		}
		j.add(NeverAnswered, first, span, "%v never answered %s in %s%s", j.To, tried, decode.Duration(max(span, end-first)), advice)
		return
	default:
		if j.Packets >= minEvents {
			j.add(OneWay, first, 0, "nothing from %v is in the capture: it never answered, or only one direction was captured", j.To)
		}
		return
	}
	if in := j.incidents[Silence]; in != nil {
		guess := ": it was paused, or the path was down"
		if j.bouncedDuring(in.at, in.at+in.longest) {
			guess = ""
		}
		j.add(Silence, in.at, in.longest, "%v answered nothing for %s at %s%s%s", j.To, decode.Duration(in.longest), clock(in.at), in.again(), guess)
	}
	// With no answer to the end, enough tries make a shorter silence count.
	if ignored || w.attempts >= 2*minAttempts && w.latest-w.since >= max(minStall, 4*j.rtt.min) {
		j.unansweredToTheEnd(end)
	}
}

// unansweredToTheEnd tells a peer that has gone from one that cannot hear.
func (j *judge) unansweredToTheEnd(end time.Duration) {
	w, hint := j.wait, ""
	if n := len(j.streams); n > 0 {
		if theirs := j.streams[n-1].partner; theirs != nil && theirs.last-w.since >= max(minSilence, 4*j.rtt.min) {
			if !j.peer.needless.persistent() { // or else the peer has this finding already
				j.add(RepliesLost, w.since, w.latest-w.since, "packets from %v do not reach %v, which goes on sending but has acknowledged none of %d tries since %s. %s",
					j.From, j.To, w.attempts, clock(w.since), routeAdvice)
			}
			return
		}
	}
	if p := j.stuck(); p != nil && !j.bouncedDuring(w.since, end) {
		hint = fmt.Sprintf("; no packet of %d bytes has ever been acknowledged, so check the path's MTU too", p.size)
	}
	j.add(StoppedAnswering, w.since, w.latest-w.since, "%v stopped answering at %s, and ignored %d tries over %s%s",
		j.To, clock(w.since), w.attempts, decode.Duration(w.latest-w.since), hint)
}

const routeAdvice = "They are dropped past the capture point, so check the route in that direction, and any firewall on it"

// unheard finds answers that are in the capture, and that the side never acts on.
func (j *judge) unheard() {
	r, what := j.opening.repeats, "the same opening"
	if !r.persistent() {
		r, what = j.needless, "data"
	}
	if r.persistent() {
		j.add(RepliesLost, r.first, r.latest-r.first, "replies do not reach %v: it repeated %s %d times over %s, though %v had answered. %s",
			j.From, what, r.count, decode.Duration(r.latest-r.first), j.To, routeAdvice)
	}
}

// stalls finds a receiver that holds its sender back.
func (j *judge) stalls() {
	if j.fabric != nil {
		j.fabric.window.end(j.side, WindowClosed, j.flow.last, true)
		j.fabric.busy.end(j.side, CreditStall, j.flow.last, true)
	}
	for _, k := range [...]struct {
		kind       Kind
		what, hint string
	}{
		{CreditStall, "credit", "is not receiving its messages as fast as they come"},
		{ReceiveStall, "a receive", "had not posted one that matches a large message"},
		{WindowClosed, "the window to open", "refused an operation, for a bad key, range or right, or for want of room"},
	} {
		in := j.incidents[k.kind]
		if in == nil || !in.isLong(j.flow.last-j.flow.first) && k.kind != WindowClosed {
			continue
		}
		open := ""
		if in.open {
			open = ", which never came"
		}
		if in.open && k.kind == WindowClosed {
			open = ", which it never did"
		}
		j.add(k.kind, in.at, in.longest, "%v stalled %s waiting for %s at %s%s%s: %v %s",
			j.From, decode.Duration(in.longest), k.what, clock(in.at), open, in.again(), j.To, k.hint)
	}
	for _, in := range j.readerStalls {
		hint := "was not reading as fast as the bytes came"
		if in.open {
			hint = "never read on"
		}
		j.add(ReaderStall, in.at, in.longest, "%v stalled %s waiting for the reader of %s at %s%s: %v %s",
			j.From, decode.Duration(in.longest), in.detail, clock(in.at), in.again(), j.To, hint)
	}
}

// events finds what the side did at a moment.
func (j *judge) events() {
	if in := j.incidents[Refused]; in != nil {
		j.add(Refused, in.at, 0, "%v refused the session at %s%s: %s", j.From, clock(in.at), in.again(), in.detail)
	}
	if in := j.incidents[Restarted]; in != nil {
		j.add(Restarted, in.at, 0, "%v restarted at %s%s: %s", j.From, clock(in.at), in.again(), in.detail)
	}
	if in := j.incidents[Rejected]; in != nil {
		j.add(Rejected, in.at, 0, "%v rejected %s, the first at %s: %s", j.From, decode.Count(in.count, "operation"), clock(in.at), in.detail)
	}
	if in := j.incidents[StaleSegments]; in != nil {
		j.add(StaleSegments, in.at, 0, "%v sent an atomic that claims several segments at %s%s: this fault in libfabric skips sequence numbers, and hangs or crashes a libfabric peer",
			j.From, clock(in.at), in.again())
	}
}

// mtu finds a limit on size, and returns how many lost packets that explains.
func (j *judge) mtu() uint64 {
	headers := 48
	if j.From.Addr.Addr().Is4() {
		headers = 28
	}
	if p := j.stuck(); p != nil && j.fabric.repeats >= minEvents {
		j.add(MTU, p.at, 0, "packets of %d bytes (%d with IP and UDP headers) never arrive at %v, though smaller ones do: the path's MTU is too small for this wire, which cannot adapt",
			p.size, int(p.size)+headers, j.To)
		return 0
	}
	l, ok := j.sizes.limit()
	if !ok {
		return 0
	}
	if l.size <= wire.BaseMTU && l.carried < wire.MinMTU {
		j.add(MTU, l.at, 0, "from %s on, no packet of %d bytes or more (%d with IP and UDP headers) arrives at %v: %d were lost, and the largest that arrived had %d bytes. rxd needs a path that carries packets of %d bytes, so raise the MTU",
			clock(l.at), l.size, l.size+headers, j.To, l.packets, l.carried, wire.MinMTU)
		return l.data
	}
	effect := "they were only probes, and the sender keeps to smaller packets"
	if l.data > 0 {
		effect = fmt.Sprintf("%d of them had data, from %s on", l.data, clock(l.at))
	}
	j.add(MTU, l.at, 0, "packets of %d bytes or more (%d with IP and UDP headers) never arrive at %v, and those of %d do: %d were lost; %s",
		l.size, l.size+headers, j.To, l.carried, l.packets, effect)
	return l.data
}

// network finds packets that are lost, marked, reordered or duplicated. It leaves
// out as many losses as were oversize, since those have their own finding.
func (j *judge) network(oversize uint64) {
	first, total := j.flow.first, j.Packets+j.lostBefore+j.gaps
	many := func(n uint64) bool { return n >= minEvents && float64(n) >= minShare*float64(total) }
	share := func(n uint64) string {
		return fmt.Sprintf("%d of %d packets to %v (%.1f%%)", n, total, j.To, 100*float64(n)/float64(total))
	}
	before, past := j.lostBefore, j.lostPast-min(oversize, j.lostPast)
	switch {
	case j.fabric != nil:
		if j.Resends >= minResends && float64(j.Resends) >= resendShare*float64(total) {
			j.add(Resends, first, 0, "%s were resends: on this wire one loss, or an ack that is a millisecond late, can repeat a whole window", share(j.Resends))
		}
	case (j.Opaque > 0 || j.acksHidden > j.acksRead) && many(j.gaps) && j.gaps > before+past:
		j.add(Loss, first, 0, "%s are missing: they were lost before the capture point, or the capture missed them", share(j.gaps))
	case !j.LossUnknown && many(before+past) && j.Resends+j.Opaque > 0:
		where := fmt.Sprintf("%d before the capture point and %d past it", before, past)
		if before == 0 {
			where = "past the capture point (on the path, or in the receiver's socket buffer)"
		} else if past == 0 {
			where = "before the capture point"
		}
		if j.flow.copied {
			where = strings.Replace(where, "the capture point", "the first capture point", 1)
		}
		j.add(Loss, first, 0, "%s were lost, %s", share(before+past), where)
	case j.LossUnknown && j.acksHidden > 0 && many(j.Resends):
		j.add(Resends, first, 0, "%s were resends, which usually means loss; the snap length cut the acks that would tell, so capture with -s 256 or more", share(j.Resends))
	}
	if many(j.Marked) {
		j.add(ECN, first, 0, "%s were marked by ECN: a router or switch on the way says that it is congested", share(j.Marked))
	}
	if many(j.Reordered) {
		j.add(Reordering, first, 0, "%s arrived out of order", share(j.Reordered))
	}
	if many(j.Duplicates) {
		j.add(Duplication, first, 0, "%s were duplicated by the network", share(j.Duplicates))
	}
}
