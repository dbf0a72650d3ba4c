package match

import "github.com/udpfab/udpfab/internal/container"

// A Receive is the matcher's part of an R.
type Receive[R any] struct {
	Pattern // must not change while it is posted

	entry container.Entry[R]
	set   *receiveSet[R]
	class *maskClass[R] // nil without a mask
}

// A receiveSet holds the posted receives that name one source, or none.
type receiveSet[R any] struct {
	untagged container.List[container.Entry[R]]
	exact    container.Index[R]
	masked   *maskSet[R] // nil until it is needed, which for most sources is never
}

// A maskSet holds receives that have a mask, in a class for each mask.
type maskSet[R any] struct {
	byMask container.Index[maskClass[R]]
	byAge  container.List[maskClass[R]]
}

// A maskClass holds receives with the same mask. They all ignore the same bits,
// so a hash of the other bits finds those that match a tag.
type maskClass[R any] struct {
	ignore   uint64
	receives container.Index[R]
	inByMask container.Entry[maskClass[R]]
	inByAge  container.Node[maskClass[R]] // no receive of the class is older than its Seq
}

// HasReceives reports whether any receive is posted. It is cheaper than a
// ReceiveFor that finds nothing.
func (x *Matcher[R, M]) HasReceives() bool { return x.posted > 0 }

// Post has r, which owner embeds, wait for a message from a source, or from any if that is nil.
// Receives with a lower seq go first.
func (x *Matcher[R, M]) Post(r *Receive[R], owner *R, from *Source[R, M], seq uint64) {
	x.posted++
	r.set = &x.scope(from).receives
	switch {
	case !r.Tagged:
		r.entry.Element = owner
		r.set.untagged.Insert(&r.entry.Node, &r.entry, seq)
	case r.Ignore == 0:
		r.set.exact.Insert(r.Tag, &r.entry, owner, seq)
	default:
		r.class = x.classFor(r.set, r.Ignore, seq)
		r.class.receives.Insert(r.key(), &r.entry, owner, seq)
	}
}

// classFor returns the class of a mask, ready for a receive of the given age.
func (x *Matcher[R, M]) classFor(s *receiveSet[R], ignore, seq uint64) *maskClass[R] {
	if s.masked == nil {
		s.masked = new(maskSet[R])
	}
	known := s.masked.byMask.First(ignore)
	if known == nil {
		c := x.classes.Get()
		c.ignore = ignore
		s.masked.byMask.Insert(ignore, &c.inByMask, c, seq)
		s.masked.byAge.Insert(&c.inByAge, c, seq)
		return c
	}
	c := known.Element
	if seq < c.inByAge.Seq() {
		s.masked.byAge.Remove(&c.inByAge)
		s.masked.byAge.Insert(&c.inByAge, c, seq)
	}
	return c
}

// Unpost undoes Post.
func (x *Matcher[R, M]) Unpost(r *Receive[R]) {
	switch c := r.class; {
	case !r.Tagged:
		r.set.untagged.Remove(&r.entry.Node)
	case c == nil:
		r.set.exact.Remove(&r.entry)
	default:
		c.receives.Remove(&r.entry)
		if c.receives.Empty() {
			r.set.masked.byMask.Remove(&c.inByMask)
			r.set.masked.byAge.Remove(&c.inByAge)
			x.classes.Put(c)
		}
		r.class = nil
	}
	r.set = nil
	x.posted--
}

// ReceiveFor returns the oldest posted receive that takes a message from a
// source, or nil. The receive stays posted.
func (x *Matcher[R, M]) ReceiveFor(from *Source[R, M], l Label) *R {
	var best *container.Entry[R]
	if l.Tagged {
		best = x.oldestTagged(&x.anyone.receives, l.Tag, nil)
		best = x.oldestTagged(&from.receives, l.Tag, best)
	} else {
		best = older(x.anyone.receives.untagged.First(), from.receives.untagged.First())
	}
	if best == nil {
		return nil
	}
	return best.Element
}

// oldestTagged returns the oldest among best and those of s that take a tag.
func (x *Matcher[R, M]) oldestTagged(s *receiveSet[R], tag uint64, best *container.Entry[R]) *container.Entry[R] {
	best = older(best, s.exact.First(tag))
	if s.masked == nil {
		return best
	}
	classes := s.masked.byAge
	for n := classes.Front(); n != nil && (best == nil || n.Seq() < best.Seq()); n = classes.After(n) {
		x.steps++
		best = older(best, n.Owner.receives.First(tag&^n.Owner.ignore))
	}
	return best
}

func older[R any](a, b *container.Entry[R]) *container.Entry[R] {
	if a == nil || b != nil && b.Seq() < a.Seq() {
		return b
	}
	return a
}
