// Package match pairs receives with messages, the oldest of each first.
//
// A Matcher holds receives that wait for a message, and messages that wait for
// a receive. It knows them only by their tag, their age and their Source. R and
// M are the caller's own types, which embed a Receive and a Message, so that
// the steady state allocates nothing.
//
// No call costs more for the number of receives or messages that wait. The cost
// grows only with the number of different masks in use.
package match

import "github.com/udpfab/udpfab/internal/container"

// A Label is what a message is matched by, beside its source.
type Label struct {
	Tag    uint64 // zero unless Tagged
	Tagged bool
}

// A Pattern says which labels a receive takes. Tagged and untagged never match.
type Pattern struct {
	Label
	Ignore uint64 // bits of the tag that may differ
}

// Matches reports whether p takes a message with the label l.
func (p Pattern) Matches(l Label) bool { return p.Tagged == l.Tagged && (p.Tag^l.Tag)&^p.Ignore == 0 }

// Overlaps reports whether some label matches both p and q.
func (p Pattern) Overlaps(q Pattern) bool {
	return Pattern{p.Label, p.Ignore | q.Ignore}.Matches(q.Label)
}

// key returns what all the tags that p takes have in common.
func (p Pattern) key() uint64 { return p.Tag &^ p.Ignore }

// A Source is one sender. It holds that sender's messages, and the receives
// that name it. The zero value is ready.
type Source[R, M any] struct {
	receives receiveSet[R]
	messages messageSet[M]
	lags     bool
}

// Trim gives up the memory of whatever is empty.
func (s *Source[R, M]) Trim() {
	s.receives.exact.Trim()
	if masked := s.receives.masked; masked != nil && masked.byAge.Empty() {
		s.receives.masked = nil
	}
	if s.messages.tagged.Empty() {
		s.messages.views = nil
	}
}

// A Matcher holds what waits at one endpoint. The zero value is ready.
type Matcher[R, M any] struct {
	anyone  Source[R, M]  // the receives that name no source, and the messages that they see first
	lagging messageSet[M] // those that they see last; see SetLagging
	posted  int
	classes container.Pool[maskClass[R]]
	filings container.Pool[filing[M]]
	steps   uint64 // turns of the loops that search, by which tests measure work
}

func (x *Matcher[R, M]) scope(from *Source[R, M]) *Source[R, M] {
	if from == nil {
		return &x.anyone
	}
	return from
}
