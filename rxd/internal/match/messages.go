package match

import (
	"slices"

	"github.com/udpfab/udpfab/internal/container"
)

// A Message is the matcher's part of an M.
type Message[M any] struct {
	Label // must not change while it is queued

	ownFiling       filing[M] // serves the first view, which saves a search a cache miss
	owner           *M
	source          *messageSet[M] // nil unless it is queued
	all             *messageSet[M] // where receives that name no source find it
	inAll, inSource container.Node[Message[M]]
	filings         *filing[M]
}

// Queued reports whether m waits in a matcher.
func (m *Message[M]) Queued() bool { return m.source != nil }

// A messageSet holds waiting messages in order of arrival: those of one source,
// or of many.
type messageSet[M any] struct {
	untagged, tagged container.List[Message[M]]
	views            []*view[M]
	searches         uint64
}

// A view indexes the tagged messages of a set under one mask.
//
// It is filled only by a search that passes over messages, and the next search
// goes on from there. So messages that are received in order are never hashed,
// and none is passed over twice.
type view[M any] struct {
	set    *messageSet[M]
	ignore uint64
	index  container.Index[Message[M]]
	last   *container.Node[Message[M]] // the index holds the set's messages up to this one
	usedAt uint64                      // by the set's count of searches
}

// A filing is a message's place in one view.
type filing[M any] struct {
	entry container.Entry[Message[M]]
	view  *view[M]
	next  *filing[M] // of the same message
}

const (
	// maxMaskedViews bounds the memory that a waiting message can take. A search
	// with yet another mask goes through the messages one by one.
	maxMaskedViews = 8
	// staleAfter is the number of searches after which an unused view may be
	// given to another mask. It keeps masks that take turns from evicting each
	// other, which would be slower than having no view.
	staleAfter = 8 * maxMaskedViews
)

func (s *messageSet[M]) list(tagged bool) *container.List[Message[M]] {
	if tagged {
		return &s.tagged
	}
	return &s.untagged
}

// HasMessages reports whether any tagged, or any untagged, message waits.
func (x *Matcher[R, M]) HasMessages(tagged bool) bool {
	return !x.anyone.messages.list(tagged).Empty() || !x.lagging.list(tagged).Empty()
}

// Messages returns every waiting message.
func (x *Matcher[R, M]) Messages() (all []*M) {
	prompt := &x.anyone.messages
	for _, list := range [...]container.List[Message[M]]{prompt.untagged, prompt.tagged, x.lagging.untagged, x.lagging.tagged} {
		for m := range list.All {
			all = append(all, m.owner)
		}
	}
	return all
}

// Enqueue has m, which owner embeds, wait for a receive. Messages with a lower seq go first.
func (x *Matcher[R, M]) Enqueue(m *Message[M], owner *M, from *Source[R, M], seq uint64) {
	m.owner, m.source, m.all = owner, &from.messages, x.setFor(from)
	x.insert(m.all, &m.inAll, m, seq)
	x.insert(m.source, &m.inSource, m, seq)
}

func (x *Matcher[R, M]) insert(s *messageSet[M], n *container.Node[Message[M]], m *Message[M], seq uint64) {
	s.list(m.Tagged).Insert(n, m, seq)
	if !m.Tagged || s.tagged.After(n) == nil {
		return
	}
	// An old message has come back, perhaps to a place that searches have passed.
	for _, v := range s.views {
		if v.last != nil && seq < v.last.Seq() {
			x.file(v, n)
		}
	}
}

// Dequeue undoes Enqueue.
func (x *Matcher[R, M]) Dequeue(m *Message[M]) {
	for m.filings != nil {
		x.unfile(&m.filings)
	}
	m.all.list(m.Tagged).Remove(&m.inAll)
	m.source.list(m.Tagged).Remove(&m.inSource)
	m.source, m.all = nil, nil
}

// MessageFor returns the oldest waiting message that p takes from a source, or
// from any if that is nil. It returns nil if there is none. The message stays queued.
func (x *Matcher[R, M]) MessageFor(from *Source[R, M], p Pattern) *M {
	m := x.oldestIn(&x.scope(from).messages, p)
	if m == nil && from == nil {
		return x.oldestIn(&x.lagging, p)
	}
	return m
}

func (x *Matcher[R, M]) oldestIn(s *messageSet[M], p Pattern) *M {
	m := s.list(p.Tagged).First()
	if m != nil && !p.Matches(m.Label) {
		m = x.search(s, p)
	}
	if m == nil {
		return nil
	}
	return m.owner
}

func (x *Matcher[R, M]) search(s *messageSet[M], p Pattern) *Message[M] {
	n, v := s.tagged.Front(), x.viewFor(s, p.Ignore)
	if v != nil && v.last != nil {
		if e := v.index.First(p.key()); e != nil {
			return e.Element
		}
		n = s.tagged.After(v.last)
	}
	for ; n != nil; n = s.tagged.After(n) {
		x.steps++
		if p.Matches(n.Owner.Label) {
			return n.Owner
		}
		if v != nil {
			x.file(v, n)
			v.last = n
		}
	}
	return nil
}

// viewFor returns the view of a mask, or nil if the set has no room for it.
// There is always room for exact tags.
func (x *Matcher[R, M]) viewFor(s *messageSet[M], ignore uint64) *view[M] {
	s.searches++
	masked := 0
	for _, v := range s.views {
		if v.ignore == ignore {
			v.usedAt = s.searches
			return v
		}
		if v.ignore != 0 {
			masked++
		}
	}
	if ignore == 0 || masked < maxMaskedViews {
		v := &view[M]{set: s, ignore: ignore, usedAt: s.searches}
		s.views = append(s.views, v)
		return v
	}
	i := slices.IndexFunc(s.views, func(v *view[M]) bool {
		return v.ignore != 0 && (v.last == nil || s.searches-v.usedAt > staleAfter)
	})
	if i < 0 {
		return nil
	}
	v := s.views[i]
	x.empty(v)
	v.ignore, v.usedAt = ignore, s.searches
	return v
}

func (x *Matcher[R, M]) empty(v *view[M]) {
	for v.last != nil {
		x.steps++
		link := &v.last.Owner.filings
		for (*link).view != v {
			link = &(*link).next
		}
		x.unfile(link)
	}
}

func (x *Matcher[R, M]) file(v *view[M], n *container.Node[Message[M]]) {
	m := n.Owner
	f := &m.ownFiling
	if f.view != nil {
		f = x.filings.Get()
	}
	f.view, f.next = v, m.filings
	m.filings = f
	v.index.Insert(m.Tag&^v.ignore, &f.entry, m, n.Seq())
}

// unfile removes the filing that link points to from its view and its message.
func (x *Matcher[R, M]) unfile(link **filing[M]) {
	f := *link
	m, v := f.entry.Element, f.view
	v.index.Remove(&f.entry)
	if v.last.Owner == m {
		v.last = v.set.tagged.Before(v.last)
	}
	*link = f.next
	*f = filing[M]{}
	if f != &m.ownFiling {
		x.filings.Put(f)
	}
}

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
				moving.Insert(n, m, n.Seq())
			}
		}
		to.list(tagged).Merge(&moving)
	}
}
