package match

import (
	"cmp"
	"slices"
)

// HasMessages reports whether any message of s waits.
func (s *Source[R, M]) HasMessages() bool {
	return !s.messages.untagged.Empty() || !s.messages.tagged.Empty()
}

// Move gives the waiting messages of one source that moves selects to another.
// They keep their age, and neither source lags afterwards.
func (x *Matcher[R, M]) Move(from, to *Source[R, M], moves func(*M) bool) {
	x.SetLagging(from, false)
	x.SetLagging(to, false)
	var all []*Message[M]
	for _, tagged := range [...]bool{false, true} {
		all = slices.AppendSeq(all, to.messages.list(tagged).All)
		for m := range from.messages.list(tagged).All {
			if moves(m.owner) {
				all = append(all, m)
			}
		}
	}
	// In this order each goes to the end of its list.
	slices.SortFunc(all, func(a, b *Message[M]) int { return cmp.Compare(a.inAll.Seq(), b.inAll.Seq()) })
	for _, m := range all {
		x.leave(m.source, m, &m.inSource)
	}
	for _, m := range all {
		m.source = &to.messages
		x.insert(m.source, &m.inSource, m.inAll.Seq())
	}
}
