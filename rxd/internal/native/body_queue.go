package native

import "github.com/udpfab/udpfab/internal/container"

// A bodyQueue holds bodies in the order in which they came.
type bodyQueue struct{ container.Ring[bodyRef] }

func (q *bodyQueue) push(b *outBody) { *q.Push() = bodyRef{b, b.serial} }

// add is push for a session that has at most maxLive bodies. A peer that starts
// and stops bodies behind one that is stuck must not grow the queue.
func (q *bodyQueue) add(b *outBody, maxLive int) {
	if q.Len() >= 64 && q.Len() > 2*maxLive {
		q.compact()
	}
	q.push(b)
}

// back returns the last body that has not been dropped, or nil.
func (q *bodyQueue) back() *outBody {
	for ; q.Len() > 0; q.PopBack() {
		if b := q.At(q.Len() - 1).get(); b != nil {
			return b
		}
	}
	return nil
}

// front returns the first body that has not been dropped, or nil.
func (q *bodyQueue) front() *outBody {
	for ; q.Len() > 0; q.Pop() {
		if b := q.At(0).get(); b != nil {
			return b
		}
	}
	return nil
}

// compact removes the entries of dropped bodies.
func (q *bodyQueue) compact() {
	for range q.Len() {
		if live := q.At(0).get(); live != nil {
			q.push(live)
		}
		q.Pop()
	}
}

// A sizeClass sends unordered bodies one at a time, normally the oldest first.
//
// Under overload with deadlines, the oldest has no time left, and its bytes would
// be wasted. So if the oldest that waited has been cancelled, the newest go first
// for some turns. None starves: while it is the oldest, no cancel renews those.
type sizeClass struct {
	waiting bodyQueue
	current bodyRef // zero between turns
	passes  int     // how many more turns go to the newest
}

// passesAfterCancel outlasts the time between two cancels under overload. Case: chunks-deadline.
const passesAfterCancel = 16

// next returns the body whose turn it is, or nil.
func (c *sizeClass) next() *outBody {
	if b := c.current.get(); b != nil {
		return b
	}
	if c.waiting.Len() > 0 && c.waiting.At(0).get() == nil {
		c.passes = passesAfterCancel
	}
	c.current = bodyRef{}
	b := c.waiting.front()
	switch {
	case b == nil:
		c.passes = 0
		return nil
	case c.passes > 0:
		c.passes--
		b = c.waiting.back()
		c.waiting.PopBack()
	default:
		c.waiting.Pop()
	}
	c.current = bodyRef{b, b.serial}
	return b
}

// endTurn takes the current body, which waits for another turn if it has more to send.
func (c *sizeClass) endTurn(b *outBody) {
	c.current = bodyRef{}
	if b.Next < b.end {
		c.waiting.push(b)
	}
}
