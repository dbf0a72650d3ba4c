package flow

import (
	"fmt"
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
			st.paths[n.Path].order.saw(p.Place.Point, n.Number)
		}
	case s.fabric != nil && h.Type.Sequenced() && !h.IsProbe():
		s.fabric.order.saw(p.Place.Point, h.Seq)
	}
	a.timeAtStations(s, p)
}

// An order has the packet number that is due next at each of the latest points.
type order []pointOrder

type pointOrder struct {
	point pcap.Point
	next  uint64
}

// saw notes a number at a point, and reports whether one as high had passed there.
func (o *order) saw(point pcap.Point, number uint64) (late bool) {
	for i := range *o {
		if at := &(*o)[i]; at.point == point {
			late = number < at.next
			at.next = max(at.next, number+1)
			return late
		}
	}
	if len(*o) == 2*maxStations {
		*o = slices.Delete(*o, 0, 1)
	}
	*o = append(*o, pointOrder{point, number + 1})
	return false
}

// isLate chooses between a packet's order at its own point and in the whole
// capture. Without copies the points are parallel links, and the whole counts.
func (s *side) isLate(atItsPoint, inTheCapture bool) bool {
	if s.flow.copied {
		return atItsPoint
	}
	return inTheCapture
}

// A station times a side's round trips on one interface of one file, and so by one clock.
type station struct {
	id pcap.Point
	// mergecap puts the captures of two hosts on one interface. The sender's own
	// has its packets with the most hops left, and the acks with the fewest.
	packetHops, ackHops uint16
	session, next       uint64 // of the latest packet, and the number that should follow it
	flight              flight
	rtt                 histogram
	trace               Series
}

func stationShare(share int) int { return max(share/maxStations, 2) }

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
	if s.rtt.n == 0 {
		return
	}
	at := s.station(s.place.Interface)
	at.packetHops, at.ackHops = s.place.Hops, s.peer.place.Hops
	at.rtt = s.rtt
	at.rtt.counts = slices.Clone(s.rtt.counts)
	if s.Trace != nil {
		at.trace = Series{slices.Clone(s.Trace.RTT.Points), s.Trace.RTT.gap}
	}
}

// admitPacket reports whether a sighting of a packet is the nearest to the
// sender so far. A nearer one than before voids what was timed.
func (at *station) admitPacket(hops uint16) bool {
	if hops > at.packetHops {
		*at = station{id: at.id, packetHops: hops, ackHops: at.ackHops}
	}
	return hops == at.packetHops
}

// admitAck is like admitPacket, for an ack on its way back to the sender.
func (at *station) admitAck(hops uint16) bool {
	if hops < at.ackHops {
		at.ackHops, at.rtt, at.trace = hops, histogram{}, Series{}
	}
	return hops == at.ackHops
}

// timeAtStations takes any sighting of a packet of s. Of a session's rails it times the first.
func (a *Analyzer) timeAtStations(s *side, p *decode.Packet) {
	ours, theirs := s.station(p.Place.Interface), s.peer.station(p.Place.Interface)
	if p.Err != nil || ours == nil || theirs == nil {
		return
	}
	// Handshake packets are admitted too, so the choice is usually made before any data.
	asPacket, asAck := ours.admitPacket(p.Place.Hops), theirs.admitAck(p.Place.Hops)
	share := stationShare(a.share)
	switch n, h := &p.Native, &p.Libfabric; {
	case p.Wire == decode.Native && n.Type == wire.TypeData && n.Path == 0:
		if asPacket && (n.Frames.Has.WantsAck() || p.Inferred) {
			ours.sent(n.Session, n.Number, p.Elapsed, share)
		}
		if ack := &n.Frames.Ack; asAck && n.Frames.Has&wire.HasAck != 0 {
			theirs.acked(ack.Ranges[0].Hi-1, p.Elapsed, ack.Hold, s.Trace != nil, share)
		}
	case p.Wire == decode.Native:
	case asPacket && h.Type.Sequenced() && !h.IsProbe():
		if h.Seq < ours.next { // a resend keeps its number, so we could not tell which try an ack answers
			ours.flight = nil
		}
		ours.sent(uint64(h.Peer), h.Seq, p.Elapsed, share)
	case asAck && h.Type == fiwire.TypeAck && !p.Cut && h.Seq > 0:
		theirs.acked(h.Seq-1, p.Elapsed, 0, s.Trace != nil, share)
	}
}

func (at *station) sent(session, number uint64, now time.Duration, share int) {
	if session != at.session {
		at.session, at.next, at.flight = session, 0, nil
	}
	if number >= at.next {
		at.next = number + 1
		at.flight.insert(sent{number: number, at: now}, share)
	}
}

// acked takes the highest number of an ack, which its sender held back for a time.
func (at *station) acked(number uint64, now, hold time.Duration, trace bool, share int) {
	at.flight = at.flight.from(number)
	if len(at.flight) == 0 || at.flight[0].number != number {
		return
	}
	d := max(now-at.flight[0].at-hold, 0)
	at.flight = at.flight[1:]
	at.rtt.add(d)
	if trace {
		at.trace.add(now, float64(d), share)
	}
}

// chooseRoundTrips settles which round trips to report. Of the stations it takes
// the one nearest to the sender, where they are longest.
func (s *side) chooseRoundTrips() {
	var best *station
	for _, at := range s.stations {
		if at.rtt.n > 0 && (best == nil || at.rtt.quantile(0.5) > best.rtt.quantile(0.5)) {
			best = at
		}
	}
	switch {
	case best != nil:
		s.useRoundTrips(best.rtt, best.trace)
	case s.rtt.n == 0 && s.handshakeRTT > 0 && !s.flow.copied:
		s.rtt.add(s.handshakeRTT)
	}
}

func (s *side) useRoundTrips(rtt histogram, trace Series) {
	s.rtt = rtt
	if s.Trace != nil {
		s.Trace.RTT = trace
	}
}

// mixedUp reports whether the flow seems to be captured twice over, in a way
// that hides which packets are copies, and returns a finding that says so.
func (f *flow) mixedUp() (Finding, bool) {
	const leftOut = "Round trips, reordering and pauses cannot be judged, and packets count twice"
	a, b := f.sides[0], f.sides[1]
	doubled := func(s *side) bool { return s.Duplicates >= minEvents && 5*s.Duplicates >= s.Packets }
	switch strays, duplicates := a.strays+b.strays, a.Duplicates+b.Duplicates; {
	case strays >= minEvents && 2*strays >= duplicates:
		return Finding{Kind: ClocksDiffer, At: f.first, Text: fmt.Sprintf(
			"%d packets were captured at two points whose clocks differ too much to match them up. %s; decode each point's capture alone",
			strays, leftOut)}, true
	case doubled(a) && doubled(b):
		return Finding{Kind: Duplication, At: f.first, Text: fmt.Sprintf(
			"%d of %d packets, in both directions, repeat an earlier one: two captures were joined, or the network duplicates packets. %s; if there were two captures, decode each alone",
			duplicates, a.Packets+b.Packets, leftOut)}, true
	}
	return Finding{}, false
}

// needsOrder reports whether findings of this kind rest on the order and times of packets.
func (k Kind) needsOrder() bool {
	switch k {
	case Reordering, Duplication, Silence, StoppedAnswering, Restarted, RepliesLost, CreditStall, ReceiveStall, ReaderStall, SlowCall:
		return true
	}
	return false
}
