package match

import (
	"slices"

	"github.com/udpfab/udpfab/internal/container"
)

// HasMessages reports whether any message of s waits.
func (s *Source[R, M]) HasMessages() bool {
	return !s.messages.untagged.Empty() || !s.messages.tagged.Empty()
}

// Lags reports what SetLagging was last told of s.
func (s *Source[R, M]) Lags() bool { return s.lags }

// setFor returns where receives that name no source find the messages of s.
func (x *Matcher[R, M]) setFor(s *Source[R, M]) *messageSet[M] {
	if s.lags {
		return &x.lagging
	}
	return &x.anyone.messages
}

// PromptMessageFor is MessageFor among the sources that do not lag.
func (x *Matcher[R, M]) PromptMessageFor(p Pattern) *M {
	return x.oldestIn(&x.anyone.messages, p)
}

// SetLagging says whether a source's messages come after all others for receives
// that name no source. They keep their age, and their order among themselves.
func (x *Matcher[R, M]) SetLagging(s *Source[R, M], lags bool) {
	from := x.setFor(s)
	s.lags = lags
	to := x.setFor(s)
	x.transfer(s, from, to, func(m *Message[M]) *container.Node[Message[M]] {
		m.all = to
		return &m.inAll
	})
}

// Move gives the waiting messages of one source that moves selects to another.
// They keep their age, and neither source lags afterwards.
func (x *Matcher[R, M]) Move(from, to *Source[R, M], moves func(*M) bool) {
	x.SetLagging(from, false)
	x.SetLagging(to, false)
	x.transfer(from, &from.messages, &to.messages, func(m *Message[M]) *container.Node[Message[M]] {
		if !moves(m.owner) {
			return nil
		}
		m.source = &to.messages
		return &m.inSource
	})
}

// transfer takes messages of s from one set to another. For each, leave returns its
// place in the first set, or nil if it stays.
func (x *Matcher[R, M]) transfer(s *Source[R, M], from, to *messageSet[M], leave func(*Message[M]) *container.Node[Message[M]]) {
	if from == to || !s.HasMessages() {
		return
	}
	for _, v := range slices.Concat(from.views, to.views) {
		x.empty(v) // Filing old messages among newer ones could cost a search for each.
	}
	for _, tagged := range [...]bool{false, true} {
		var moving container.List[Message[M]]
		for _, m := range slices.Collect(s.messages.list(tagged).All) {
			if n := leave(m); n != nil {
				from.list(tagged).Remove(n)
				moving.Insert(n, n.Seq())
			}
		}
		to.list(tagged).Merge(&moving)
	}
}
