package mux

import "github.com/udpfab/udpfab/internal/observe"

// Describe fills in d, and reports whether the stream has an owner that shows it.
// Bytes that could leave are held back by whatever limits the session.
func (s *Stream) Describe(d *observe.Stream, sessionLimit string) bool {
	owner, ok := s.Owner.(observe.Describer)
	if !ok {
		return false
	}
	out, side := &s.out, observe.Client
	if s.isTheirs() {
		side = observe.Server
	}
	sent := min(out.Next, out.end)
	*d = observe.Stream{
		Side: observe.Sides[side], Unread: uint64(s.Readable()),
		Flow: observe.Flow{Sent: sent, Received: s.in.got.Base, Window: out.limit - min(sent, out.limit), Resends: out.resends},
	}
	switch {
	case out.dropped:
	case out.ready() > 0 || out.HasLost() || d.Window == 0 && out.AwaitsAck():
		d.Limit = sessionLimit
	case d.Window == 0 && sent > 0 && (sent < out.end || !out.fin):
		d.Limit = observe.LimitReader
	}
	owner.Describe(d)
	return true
}
