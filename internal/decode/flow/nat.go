package flow

import (
	"slices"

	"github.com/udpfab/udpfab/internal/decode"
)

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
	f.Start, f.End = min(f.Start, gone.Start), max(f.End, gone.End)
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
		a.expect(end.peer, end.opening.key.id)
	}
	if len(s.streams) > 0 && len(reply.streams) > 0 {
		ours, theirs := s.streams[len(s.streams)-1], reply.streams[len(reply.streams)-1]
		ours.partner, theirs.partner = theirs, ours
	}
}
