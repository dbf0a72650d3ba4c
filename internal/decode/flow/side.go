package flow

import (
	"time"

	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// A side is one end of a flow, as a sender.
type side struct {
	Direction
	timing // by the first sighting of each packet
	flow   *flow
	peer   *side
	limit  *limits

	firstByte, lastByte  time.Duration // when payload was first sent, and last sent or acknowledged
	openings             uint64        // packets that began a handshake
	hellos               run           // since the peer last answered one
	opening              opening
	needless             run // resends of what the peer had acknowledged
	wait                 run // its attempts since it last had an answer
	handshakeRTT         time.Duration
	lostBefore, lostPast uint64     // Lost, by which side of the capture point
	gaps                 uint64     // packet numbers not seen, whose fate no ack tells
	reportedMarks        uint64     // ECN marks, as the peer's acks count them
	acksRead, acksHidden uint64     // the peer's packets that have an ack, and those that may hide one
	strays               uint64     // copies that came too long after the packet to be recognised as such
	place                pcap.Place // of its latest packet
	port                 uint16     // from which that came
	stations             []*station
	bounces              []bounce
	sizes                sizes
	incidents            map[Kind]incident
	readerStalls         []incident // of the pipes that waited longest, each named in its detail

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

// once returns an incident that happened at a moment.
func once(at time.Duration, detail string) incident {
	return incident{count: 1, at: at, detail: detail}
}

// lasting returns one that happened between two times. Open says that it was never relieved.
func lasting(from, to time.Duration, open bool) incident {
	d := max(to-from, 0)
	return incident{count: 1, at: from, longest: d, total: d, open: open}
}

// plus returns the sum of in and a later incident.
func (in incident) plus(next incident) incident {
	if in.count == 0 {
		return next
	}
	in.count, in.total = in.count+next.count, in.total+next.total
	if next.longest > in.longest {
		in.at, in.longest, in.open = next.at, next.longest, next.open
	}
	return in
}

func (s *side) note(kind Kind, in incident) {
	if in.count > 0 {
		s.incidents[kind] = s.incidents[kind].plus(in)
	}
}

// isLong reports whether stalls are a finding. Many short ones are once they take most of a span.
func (in incident) isLong(span time.Duration) bool {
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

// end returns the stall as an incident, which is zero if there was none.
func (w *stall) end(now time.Duration, open bool) incident {
	if !w.active {
		return incident{}
	}
	w.active = false
	return lasting(w.since, now, open)
}

// A run counts packets of one kind.
type run struct {
	count         uint64
	first, latest time.Duration
}

func (r *run) add(now time.Duration) {
	if r.count == 0 {
		r.first = now
	}
	r.count++
	r.latest = now
}

func (r run) span() time.Duration { return r.latest - r.first }

// persistent reports whether packets that ask again for an answer, which the capture
// already has, go on too long for it to be merely on its way.
func (r run) persistent() bool { return r.count >= minAttempts && r.span() >= 2*minSilence }

const (
	// Packets closer together than this are one attempt.
	attemptGap  = 5 * time.Millisecond
	minAttempts = 3
	// Shorter silences happen on any busy host.
	minSilence = 250 * time.Millisecond
)

// ask notes a packet that calls for an answer.
func (s *side) ask(now time.Duration) {
	if s.wait.count == 0 || now-s.wait.latest >= attemptGap {
		s.wait.add(now)
	}
}

// waited reports whether by now the side's wait has lasted a given time, and several round trips.
func (s *side) waited(now, least time.Duration) bool {
	return now-s.wait.first >= max(least, 4*s.rtt.min)
}

// ignored reports whether the side has been kept waiting too long by now.
func (s *side) ignored(now time.Duration) bool {
	return s.wait.count >= minAttempts && s.waited(now, minSilence)
}

func (s *side) answered(now time.Duration) {
	if s.ignored(now) {
		s.note(Silence, lasting(s.wait.first, now, false))
	}
	s.wait = run{}
}

// An opening is a side's handshake, until the side goes on to send something else.
type opening struct {
	id       uint64 // of the latest hello
	cookie   bool   // whether that had one
	answered bool
	repeats  run // of that hello, after its answer
}

// hello notes a handshake packet that calls for an answer.
func (s *side) hello(now time.Duration, id uint64, cookie bool) {
	switch o := &s.opening; {
	case o.id != id || o.cookie != cookie:
		*o = opening{id: id, cookie: cookie}
	case o.answered:
		o.repeats.add(now)
	}
	if !cookie {
		s.openings++
	}
	s.ask(now)
	s.hellos.add(now)
}

// greeted notes the answer to a hello.
func (s *side) greeted(now time.Duration) {
	if s.hellos.count == 1 && s.handshakeRTT == 0 {
		s.handshakeRTT = max(now-s.hellos.first, 0)
	}
	s.hellos, s.opening.answered = run{}, true
	s.answered(now)
}

// sending notes a packet number going by.
func (s *side) sending(now time.Duration, number uint64, resend bool) {
	series := &s.Trace.Sent
	if resend {
		s.Resends++
		series = &s.Trace.Resent
	}
	series.add(now, float64(number), s.limit.points)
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
	if s.limit.points > 0 {
		s.Trace.Goodput.add(now, n)
	}
}

// shrink brings the side's tables within limits that have fallen.
func (s *side) shrink() {
	for _, st := range s.streams {
		for _, p := range st.paths {
			if p != nil {
				p.flight.shrink(s.limit.entries)
			}
		}
	}
	if s.fabric != nil {
		s.fabric.flight.shrink(s.limit.entries)
	}
	for _, at := range s.stations {
		at.flight.shrink(s.limit.entries / maxStations)
		at.trace.thin(s.limit.entries / maxStations)
	}
	for _, series := range []*Series{&s.Trace.Sent, &s.Trace.Resent, &s.Trace.Acked, &s.trace} {
		series.thin(s.limit.points)
	}
}
