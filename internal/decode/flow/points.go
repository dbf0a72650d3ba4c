package flow

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// This file deals with a flow that was captured at several points, such as at
// both ends. Counts come from the first sighting of each packet. Order and time
// cannot: each point misses different packets, and may have its own clock.

// maxStations is how many stations time each sender.
const maxStations = 4

// addCopy takes a further sighting of a packet of s.
func (a *Analyzer) addCopy(s *side, p *decode.Packet) {
	if !s.flow.copied {
		s.flow.copied = true
		s.startStations()
		s.peer.startStations()
	}
	switch n, h := &p.Native, &p.Libfabric; {
	case p.Wire == decode.Native:
		a.translate(s, p)
		if st := a.streams[n.Session]; st != nil && n.Type == wire.TypeData && st.paths[n.Path] != nil {
			st.paths[n.Path].isLate(p, n.Number)
		}
	case s.fabric != nil && h.Type.Sequenced() && !h.IsProbe():
		s.fabric.isLate(p, h.Seq)
	}
	s.timeAtStations(p)
}

// An order has the packet number that is due next at a point.
type order struct {
	point pcap.Point
	next  uint64
	ports [2]uint16 // of the packet before that one
}

// pass notes the number of a packet, and reports whether one as high had passed between the
// same ports. Other ports mean another route and another socket, which keep no order with these.
func (o *order) pass(p *decode.Packet, number uint64) (late bool) {
	ports := [2]uint16{p.Src.Port(), p.Dst.Port()}
	if number >= o.next {
		o.next, o.ports = number+1, ports
		return false
	}
	return ports == o.ports
}

// isLate is like pass, at the packet's own point.
func (h *path) isLate(p *decode.Packet, number uint64) bool {
	for i := range h.orders {
		if at := &h.orders[i]; at.point == p.Place.Point {
			return at.pass(p, number)
		}
	}
	if len(h.orders) == 2*maxStations {
		h.orders = slices.Delete(h.orders, 0, 1)
	}
	h.orders = append(h.orders, order{point: p.Place.Point})
	return h.orders[len(h.orders)-1].pass(p, number)
}

// A timing has round trips.
type timing struct {
	rtt   histogram
	trace Series
}

func (t *timing) roundTrip(now, d time.Duration, points int) {
	d = max(d, 0)
	t.rtt.add(d)
	t.trace.add(now, float64(d), points)
}

// A station times a side's round trips on one interface of one file, and so by one clock.
type station struct {
	id pcap.Point
	// mergecap puts the captures of two hosts on one interface. The sender's own
	// has its packets with the most hops left, and the acks with the fewest.
	packetHops, ackHops uint16
	session, next       uint64 // of the latest packet, and the number that should follow it
	flight              flight
	timing
}

// station returns the station on an interface, or nil if there are too many.
func (s *side) station(id pcap.Point) *station {
	for _, at := range s.stations {
		if at.id == id {
			return at
		}
	}
	if len(s.stations) == maxStations {
		return nil
	}
	at := &station{id: id, ackHops: math.MaxUint16}
	s.stations = append(s.stations, at)
	return at
}

// startStations hands what was timed before the flow's first copy to the
// station where it was seen. Until then there was only one clock.
func (s *side) startStations() {
	if s.rtt.n > 0 {
		at := s.station(s.place.Interface)
		at.packetHops, at.ackHops, at.timing = s.place.Hops, s.peer.place.Hops, s.timing
		at.rtt.counts, at.trace.Points = maps.Clone(s.rtt.counts), slices.Clone(s.trace.Points)
	}
}

// timeAtStations takes any sighting of a packet of s. Of a session's rails it times the first.
func (s *side) timeAtStations(p *decode.Packet) {
	ours, theirs, hops := s.station(p.Place.Interface), s.peer.station(p.Place.Interface), p.Place.Hops
	if p.Err != nil || ours == nil || theirs == nil {
		return
	}
	// A sighting nearer to the sender than before voids what was timed. Those of
	// the handshake count too, so the choice is usually made before any data.
	if hops > ours.packetHops {
		*ours = station{id: ours.id, packetHops: hops, ackHops: ours.ackHops}
	}
	if hops < theirs.ackHops {
		theirs.ackHops, theirs.timing = hops, timing{}
	}
	asPacket, asAck := hops == ours.packetHops, hops == theirs.ackHops
	switch n, h := &p.Native, &p.Libfabric; {
	case p.Wire == decode.Native && n.Type == wire.TypeData && n.Path == 0:
		if asPacket && (n.Frames.Has.WantsAck() || p.Inferred) {
			ours.sent(n.Session, n.Number, p.Elapsed, s.limit)
		}
		if ack := &n.Frames.Ack; asAck && n.Frames.Has&wire.HasAck != 0 {
			theirs.acked(ack.Ranges[0].Hi-1, p.Elapsed, ack.Hold, s.limit)
		}
	case p.Wire == decode.Native:
	case asPacket && h.Type.Sequenced() && !h.IsProbe():
		if h.Seq < ours.next { // a resend keeps its number, so we could not tell which try an ack answers
			ours.flight = nil
		}
		ours.sent(uint64(h.Peer), h.Seq, p.Elapsed, s.limit)
	case asAck && h.Type == fiwire.TypeAck && !p.Cut && h.Seq > 0:
		theirs.acked(h.Seq-1, p.Elapsed, 0, s.limit)
	}
}

func (at *station) sent(session, number uint64, now time.Duration, limit *limits) {
	if session != at.session {
		at.session, at.next, at.flight = session, 0, nil
	}
	if number >= at.next {
		at.next = number + 1
		at.flight.insert(sent{number: number, at: now}, limit.entries/maxStations)
	}
}

// acked takes the highest number of an ack, which its sender held back for a time.
func (at *station) acked(number uint64, now, hold time.Duration, limit *limits) {
	at.flight = at.flight.from(number)
	if len(at.flight) > 0 && at.flight[0].number == number {
		at.roundTrip(now, now-at.flight[0].at-hold, min(limit.points, limit.entries/maxStations))
		at.flight = at.flight[1:]
	}
}

// bestTiming returns the round trips to report. Of the stations it takes the one
// nearest to the sender, where they are longest.
func (s *side) bestTiming() (best timing) {
	for _, at := range s.stations {
		if best.rtt.n == 0 || at.rtt.quantile(0.5) > best.rtt.quantile(0.5) {
			best = at.timing
		}
	}
	if best.rtt.n == 0 {
		best = s.timing
	}
	if best.rtt.n == 0 && s.handshakeRTT > 0 && !s.flow.copied {
		best.rtt.add(s.handshakeRTT)
	}
	return best
}

// mixedUp returns a finding if the flow seems to be captured twice over, in a way
// that hides which packets are copies.
func (f *flow) mixedUp() (Finding, bool) {
	const leftOut = "Round trips, reordering and pauses cannot be judged, and packets count twice"
	a, b := f.sides[0], f.sides[1]
	doubled := func(s *side) bool { return s.Duplicates >= minEvents && 5*s.Duplicates >= s.Packets }
	switch strays, duplicates := a.strays+b.strays, a.Duplicates+b.Duplicates; {
	case strays >= minEvents && 2*strays >= duplicates:
		return Finding{Kind: ClocksDiffer, At: Seconds(f.start), Text: fmt.Sprintf(
			"%d packets were captured at two points whose clocks differ too much to match them up. %s; decode each point's capture alone",
			strays, leftOut)}, true
	case doubled(a) && doubled(b):
		return Finding{Kind: Duplication, At: Seconds(f.start), Text: fmt.Sprintf(
			"%d of %d packets, in both directions, repeat an earlier one: two captures were joined, or the network duplicates packets. %s; if there were two captures, decode each alone",
			duplicates, a.Packets+b.Packets, leftOut)}, true
	}
	return Finding{}, false
}

// needOrder has the kinds of finding that rest on the order and times of packets.
var needOrder = []Kind{Reordering, Duplication, Silence, StoppedAnswering, Restarted, RepliesLost, CreditStall, ReceiveStall, ReaderStall, SlowCall}

// maxAddressPairs bounds Analyzer.sides, to which a NAT can add without end.
const maxAddressPairs = 4 * MaxFlows

// translate learns from a copy of a packet of s that a NAT gave it other
// addresses. Replies to those addresses then belong to the same flow.
func (a *Analyzer) translate(s *side, p *decode.Packet) {
	src, dst := ends(p)
	// Each further rail has addresses of its own, which are no translation.
	if src == s.From && dst == s.To || p.Native.Path != 0 || s.From.isWildcard() || s.To.isWildcard() {
		return
	}
	if src != s.From && !src.isWildcard() {
		s.Translated = src
	}
	if dst != s.To && !dst.isWildcard() {
		s.peer.Translated = dst
	}
	other := a.sides[[2]End{src, dst}]
	if other == s || other == nil && len(a.sides) >= maxAddressPairs {
		return
	}
	if other != nil && other.flow != s.flow && other.Packets == 0 && s.peer.Packets == 0 {
		a.join(s, other.peer)
	}
	a.sides[[2]End{src, dst}], a.sides[[2]End{dst, src}] = s, s.peer
}

// join makes one flow of two that each have only one direction. A capture that
// begins in mid-session starts both before any copy shows that they belong together.
func (a *Analyzer) join(s, reply *side) {
	f, gone := s.flow, reply.flow
	f.start, f.end = min(f.start, gone.start), max(f.end, gone.end)
	f.untimed = f.untimed || gone.untimed
	a.flows = slices.DeleteFunc(a.flows, func(other *flow) bool { return other == gone })

	// Whatever led to one of the two empty sides must now lead to its replacement.
	a.sides[[2]End{s.To, s.From}], a.sides[[2]End{reply.To, reply.From}] = reply, s
	if reply.From != s.To {
		reply.Translated = reply.From
	}
	reply.From, reply.To = s.To, s.From
	reply.flow, reply.peer, s.peer = f, s, reply
	f.sides = [2]*side{s, reply}
	for _, end := range f.sides {
		a.expect(end.peer, end.opening.id)
	}
	if len(s.streams) > 0 && len(reply.streams) > 0 {
		ours, theirs := s.streams[len(s.streams)-1], reply.streams[len(reply.streams)-1]
		ours.partner, theirs.partner = theirs, ours
	}
}
