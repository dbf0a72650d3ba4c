package flow

import (
	"time"

	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// A side is one end of a flow, as a sender.
type side struct {
	Direction
	flow *flow
	peer *side

	rtt                  histogram
	firstByte, lastByte  time.Duration // when payload was first sent, and last sent or acknowledged
	openings             uint64        // packets that began a handshake
	helloAt              time.Duration
	hellos               int // since the peer last answered one
	opening              opening
	tlsPackets           uint64
	tlsAt                time.Duration // when it sent the first of those
	needless             repeats       // resends of what the peer had acknowledged
	handshakeRTT         time.Duration
	lostBefore, lostPast uint64     // Lost, by which side of the capture point
	gaps                 uint64     // packet numbers not seen, whose fate no ack tells
	reportedMarks        uint64     // ECN marks, as the peer's acks count them
	acksRead, acksHidden uint64     // the peer's packets that have an ack, and those that may hide one
	strays               uint64     // copies that came too long after the packet to be recognised as such
	place                pcap.Place // of its latest packet
	stations             []*station
	bounces              []bounce
	wait                 wait
	sizes                sizes
	incidents            map[Kind]*incident
	readerStalls         []incident // of the pipes that waited longest, each named in its detail
	methods              map[string]*Method

	streams []*stream // the latest sessions on the native wire, oldest first
	fabric  *fabricSender
}

// An incident sums up the times that one kind of thing happened.
type incident struct {
	count          uint64
	at             time.Duration // the start of the longest, or else of the first
	longest, total time.Duration
	open           bool   // the longest had not ended when the capture did
	detail         string // of the first
}

// note records that something of this kind began at a time and lasted d.
func (s *side) note(kind Kind, at, d time.Duration, detail string) {
	s.incident(kind, at, detail).add(at, d, false)
}

// incident returns the sum for a kind, which it starts if need be.
func (s *side) incident(kind Kind, at time.Duration, detail string) *incident {
	in := s.incidents[kind]
	if in == nil {
		if s.incidents == nil {
			s.incidents = make(map[Kind]*incident)
		}
		in = &incident{at: at, detail: detail}
		s.incidents[kind] = in
	}
	return in
}

func (in *incident) add(at, d time.Duration, open bool) {
	in.count++
	in.total += d
	if d > in.longest {
		in.at, in.longest = at, d
	}
	if d == in.longest {
		in.open = open
	}
}

// isLong reports whether stalls are a finding. Many short ones are once they take most of a span.
func (in *incident) isLong(span time.Duration) bool {
	return in.longest >= minStall || in.total >= 2*minStall && in.total >= span/2
}

// A stall is a time during which a sender waits for its receiver's application.
type stall struct {
	active bool
	since  time.Duration
}

func (w *stall) begin(now time.Duration) {
	if !w.active {
		*w = stall{true, now}
	}
}

// end notes the stall, if there is one. Open says that it was never relieved.
func (w *stall) end(s *side, kind Kind, now time.Duration, open bool) {
	if !w.active {
		return
	}
	w.active = false
	s.incident(kind, w.since, "").add(w.since, max(now-w.since, 0), open)
}

// A wait is a sender's attempts since it last had an answer.
type wait struct {
	since, latest time.Duration
	attempts      int
}

const (
	// Packets closer together than this are one attempt.
	attemptGap  = 5 * time.Millisecond
	minAttempts = 3
	// Shorter silences happen on any busy host.
	minSilence = 250 * time.Millisecond
)

// ask notes a packet that calls for an answer.
func (s *side) ask(now time.Duration) {
	switch w := &s.wait; {
	case w.attempts == 0:
		*w = wait{now, now, 1}
	case now-w.latest >= attemptGap:
		w.latest = now
		w.attempts++
	}
}

// ignored reports whether the side has been kept waiting too long by now.
func (s *side) ignored(now time.Duration) bool {
	return s.wait.attempts >= minAttempts && now-s.wait.since >= max(minSilence, 4*s.rtt.min)
}

func (s *side) answered(now time.Duration) {
	if s.ignored(now) {
		s.note(Silence, s.wait.since, now-s.wait.since, "")
	}
	s.wait = wait{}
}

// repeats counts a side's packets that ask again for an answer which the capture
// already has. A long run of them means that answers do not get through.
type repeats struct {
	count         uint64
	first, latest time.Duration
}

func (r *repeats) add(now time.Duration) {
	if r.count == 0 {
		r.first = now
	}
	r.count++
	r.latest = now
}

// persistent reports whether the run is too long for answers to be merely on their way.
func (r *repeats) persistent() bool {
	return r.count >= minAttempts && r.latest-r.first >= 2*minSilence
}

// An opening is a side's handshake, until the side goes on to send something else.
type opening struct {
	key      helloKey // of the latest hello
	answered bool
	repeats
}

// A helloKey is the same for a hello and its repeats.
type helloKey struct {
	id     uint64
	cookie bool
}

// hello notes a handshake packet that calls for an answer.
func (s *side) hello(now time.Duration, key helloKey) {
	switch o := &s.opening; {
	case o.key != key:
		*o = opening{key: key}
	case o.answered:
		o.add(now)
	}
	s.ask(now)
	s.helloAt = now
	s.hellos++
}

// greeted notes the answer to a hello.
func (s *side) greeted(now time.Duration) {
	if s.hellos == 1 && s.handshakeRTT == 0 {
		s.handshakeRTT = max(now-s.helloAt, 0)
	}
	s.hellos, s.opening.answered = 0, true
	s.answered(now)
}

// carried counts n bytes of payload that had not been seen before.
func (s *side) carried(now time.Duration, n uint64) {
	if n == 0 {
		return
	}
	if s.Bytes == 0 {
		s.firstByte = now
	}
	s.Bytes += n
	s.lastByte = max(s.lastByte, now)
	if s.Trace != nil {
		s.Trace.Goodput.add(now, n)
	}
}

func (s *side) roundTrip(now, d time.Duration, share int) {
	d = max(d, 0)
	s.rtt.add(d)
	if s.Trace != nil {
		s.Trace.RTT.add(now, float64(d), share)
	}
}

// shrink brings the side's tables within a smaller share.
func (s *side) shrink(share int) {
	for _, st := range s.streams {
		for _, p := range st.paths {
			if p != nil {
				p.flight.shrink(share)
			}
		}
	}
	for _, at := range s.stations {
		at.flight.shrink(stationShare(share))
		at.trace.thin(stationShare(share))
	}
	if s.fabric != nil {
		s.fabric.flight.shrink(share)
	}
	if t := s.Trace; t != nil {
		for _, series := range []*Series{&t.Sent, &t.Resent, &t.Acked, &t.RTT} {
			series.thin(share)
		}
	}
}
