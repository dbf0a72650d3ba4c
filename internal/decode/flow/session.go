package flow

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	// A flow remembers this many sessions, so that their late packets are recognised.
	keptSessions = 3
	// It remembers this many while they are private and open, since those run side by side.
	maxSessions = keptSessions + wire.MaxShards
	// A sender checks a Reset by sending a Hello at once. This much time allows
	// for a few of those to be lost.
	queryWithin = time.Second
	// A session that was in use this recently has not lapsed.
	freshSession = 2 * time.Second
	// A packet with hidden contents that is this small is most likely an ack.
	ackSize = wire.HeaderLen + wire.TagLen + 24
	// An encrypted one with a single byte is a ping, with which a sender probes a silent peer.
	pingSize = wire.HeaderLen + wire.TagLen + 1
)

// An origin is what a handshake tells of a stream, which exists only if Data follows.
type origin struct {
	side *side
	// The rest comes from the Welcome.
	wants    uint64 // the partner's id
	welcomed time.Duration
	opener   bool // the side sent the Hello
	private  bool // the session stands beside the others of its ends
}

// A stream is one direction of a session on the native wire.
type stream struct {
	id      uint64  // the Session in its packets
	partner *stream // the other direction, once seen
	origin

	first, last time.Duration
	paths       [wire.MaxPaths]*path
	opaque      bool // the contents of its latest packet were hidden
	goodbye     bool
	operations
	pipes

	reset   bool // the peer has disowned the session, and not gone on with it
	resetAt time.Duration
	queried bool // the sender began a handshake after that
}

// closed reports whether either end has said goodbye.
func (st *stream) closed() bool { return st.goodbye || st.partner != nil && st.partner.goodbye }

// sideBySession returns the sender of a packet that has a known id, or nil.
// That keeps a session in one flow across its rails and through a NAT.
func (a *Analyzer) sideBySession(p *decode.Packet) *side {
	n := &p.Native
	if p.Wire != decode.Native || p.Err != nil || n.Version == 0 {
		return nil
	}
	// A Hello and a Reset name the id that their receiver is to use, or has used.
	id, fromPeer := n.Session, false
	if n.Type == wire.TypeHello || n.Type == wire.TypeReset {
		id, fromPeer = n.Number, true
	}
	var s *side
	if st := a.streams[id]; st != nil {
		s = st.side
	} else if o, ok := a.origins.Get(id); ok && !o.side.From.learnsFrom(p) && !o.side.To.learnsFrom(p) {
		s = o.side
	}
	if s != nil && fromPeer {
		return s.peer
	}
	return s
}

// expect notes that s will send packets with an id.
func (a *Analyzer) expect(s *side, id uint64) {
	if o, _ := a.origins.Get(id); id != 0 {
		o.side = s
		a.origins.Put(id, o)
	}
}

func (a *Analyzer) native(s *side, p *decode.Packet) {
	n, now := &p.Native, p.Elapsed
	s.Sealed = s.Sealed || n.Sealed
	switch n.Type {
	case wire.TypeData:
		s.opening = opening{}
		a.data(a.stream(s, n.Session, now), p)
	case wire.TypeHello:
		a.expect(s.peer, n.Number)
		s.hello(now, n.Number, n.Cookie)
		for _, st := range s.streams {
			st.queried = st.queried || st.reset && now-st.resetAt < queryWithin
		}
	case wire.TypeRetry:
		a.expect(s, n.Session) // The capture may have begun after the Hello.
		s.peer.greeted(now)
		if s.peer.opening.cookie { // the cookie was not accepted, so the same Hello is not answered yet
			s.peer.opening.answered = false
		}
	case wire.TypeWelcome:
		s.peer.greeted(now)
		a.welcome(s, n, now)
	case wire.TypeRefuse:
		s.peer.greeted(now)
		s.peer.opening.answered = false // Anyone can forge a refusal, so its receiver rightly tries again.
		s.note(Refused, once(now, wire.Refusal(n.Number).String()))
	case wire.TypeTLS:
		s.flow.tls.add(now)
	case wire.TypeReset:
		s.peer.answered(now)
		if st := a.streams[n.Number]; st != nil && !st.reset {
			st.reset, st.resetAt = true, now
		}
	}
}

func (a *Analyzer) welcome(s *side, n *decode.NativePacket, now time.Duration) {
	if n.HasParams && n.Params.Query != 0 { // the Reset was stale or forged
		for _, st := range s.peer.streams {
			st.reset = st.reset && st.id != n.Params.Query
		}
	} else if n.Number != 0 { // or else it answers a query, and opens nothing
		purpose, _ := wire.PurposeOf(n.Session)
		private := n.Version > 1 && (purpose == wire.ForPrivate || purpose == wire.ForMember)
		a.origins.Put(n.Session, origin{side: s, wants: n.Number, private: private})
		a.origins.Put(n.Number, origin{side: s.peer, wants: n.Session, private: private, opener: true, welcomed: now})
	}
}

// stream returns the stream with an id, which it starts if need be.
func (a *Analyzer) stream(s *side, id uint64, now time.Duration) *stream {
	if st := a.streams[id]; st != nil {
		return st
	}
	st := &stream{id: id, first: now}
	st.origin, _ = a.origins.Get(id)
	st.side = s
	if st.opener && !st.private {
		s.reopened(st.welcomed)
	}
	for _, other := range slices.Backward(s.peer.streams) {
		if other.partner == nil && (other.id == st.wants || st.wants == 0 && other.wants == 0) {
			st.partner, other.partner = other, st
			break
		}
	}
	if n := len(s.streams); n >= keptSessions {
		i := slices.IndexFunc(s.streams[:n-keptSessions+1], func(st *stream) bool { return !st.private || st.closed() || n == maxSessions })
		if i >= 0 {
			old := s.streams[i]
			a.finish(old, old.last)
			delete(a.streams, old.id)
			s.streams = slices.Delete(s.streams, i, i+1)
		}
	}
	s.streams, a.streams[id] = append(s.streams, st), st
	return st
}

// reopened notes that s began a new session. If its last session was still
// healthy, s must have restarted and forgotten it.
func (s *side) reopened(at time.Duration) {
	if len(s.streams) == 0 {
		return
	}
	old := s.streams[len(s.streams)-1]
	other := old.partner
	if other == nil || old.private || old.closed() || old.reset || other.reset || other.first > at {
		return
	}
	if in := s.incidents[Silence]; in.count > 0 && in.at+in.longest >= old.last { // a silence explains it: the side gave up on its peer
		return
	}
	if at-old.last < freshSession {
		s.note(Restarted, once(at, "it opened a new session without ending the old one"))
	}
}

func (a *Analyzer) data(st *stream, p *decode.Packet) {
	s, n, now := st.side, &p.Native, p.Elapsed
	st.last, st.opaque = now, n.Opaque
	if st.paths[n.Path] == nil {
		st.paths[n.Path] = &path{side: s, marksKnown: n.Number == 0}
		s.Paths = max(s.Paths, int(n.Path)+1)
	}
	h := st.paths[n.Path]
	allArrived := len(h.flight) == 0 && h.acked.end() > 0
	if !h.saw(p) {
		return
	}
	s.sending(now, n.Number, n.Resend)
	if p.Marked() {
		s.Marked++
	}
	if n.Opaque {
		s.Opaque++
	}
	has := n.Frames.Has
	st.goodbye = st.goodbye || has&wire.HasGoodbye != 0
	switch {
	case st.closed():
		s.wait, s.peer.wait = run{}, run{}
		st.giveUp(now)
		if st.partner != nil {
			st.partner.giveUp(now)
		}
	case n.Number < h.acked.end(): // a later packet has been answered already
	case has.WantsAck() && !n.Probe(), n.Opaque && p.Len > ackSize, n.Opaque && n.Sealed && p.Len == pingSize:
		s.ask(now)
	}

	switch fresh := a.chunks(st, p); {
	case fresh || !allArrived && n.Resend:
		s.needless = run{}
	case n.Resend && n.Placed:
		s.needless.add(now)
	}
	switch {
	case has&wire.HasAck != 0:
		s.peer.acksRead++
	case p.Inferred: // an ack travels in the first packet of a train
	case n.Opaque, p.Cut && has == 0:
		s.peer.acksHidden++
	}
	other := st.partner
	if other == nil || p.Cut || n.Opaque { // whether it acknowledges anything is unknown
		s.peer.answered(now)
	}
	if other == nil {
		return
	}
	if other.queried && !p.Inferred {
		other.reset, other.queried = false, false
	}
	if acked := other.paths[n.Path]; acked != nil && has&wire.HasAck != 0 && acked.ack(&n.Frames.Ack, now) {
		s.peer.answered(now)
		s.needless = run{}
		other.beginReaderStalls(now)
	}
}

// finish settles what was still open when the stream ended.
func (a *Analyzer) finish(st *stream, end time.Duration) {
	for _, p := range st.paths {
		if p != nil {
			p.finish()
		}
	}
	if st.reset {
		end = st.resetAt
	}
	st.giveUp(min(end, st.side.flow.end))
	if st.closed() {
		end = st.last
	}
	a.settleAll(st, end, st.isWhole() && st.partner.isWhole())
	// A Reset also answers a Goodbye, which encryption may hide. Then it means a
	// restart only if the sender went on to query it.
	confirmed := st.partner != nil || st.wants == 0
	if st.reset && confirmed && !st.closed() && (st.queried || !st.opaque) {
		st.side.peer.note(Restarted, once(st.resetAt, "it no longer knew the session"))
	}
}
