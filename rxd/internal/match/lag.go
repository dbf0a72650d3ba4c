package match

import "github.com/udpfab/udpfab/internal/container"

// Lags reports what SetLagging was last told of s.
func (s *Source[R, M]) Lags() bool { return s.lags }

// SetLagging says whether a source's messages come after all others for receives
// that name no source. They keep their age, and their order among themselves.
func (x *Matcher[R, M]) SetLagging(s *Source[R, M], lags bool) {
	if s.lags == lags {
		return
	}
	from := x.setFor(s)
	s.lags = lags
	to := x.setFor(s)
	if !s.HasMessages() {
		return
	}
	for _, v := range to.views {
		x.empty(v) // Filing old messages among newer ones could cost a search for each.
	}
	for _, tagged := range [...]bool{false, true} {
		var moving container.List[Message[M]]
		for m := range s.messages.list(tagged).All {
			x.leave(from, m, &m.inAll)
			m.all = to
			moving.Insert(&m.inAll, m.inAll.Seq())
		}
		to.list(tagged).Merge(&moving)
	}
}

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
