package container

// A Node is an element's place in one List. The element embeds a node for each
// list that it can be in, so that joining a list allocates nothing.
type Node[T any] struct {
	next, prev *Node[T]
	Owner      *T
	seq        uint64
}

// Seq returns the number under which n was last inserted.
func (n *Node[T]) Seq() uint64 { return n.seq }

// Listed reports whether n is in a list.
func (n *Node[T]) Listed() bool { return n.next != nil }

// A List is a ring of nodes in order of their sequence numbers. It is one
// pointer, so that an Index can hold it by value. The zero value is empty.
type List[T any] struct{ head *Node[T] }

// Empty reports whether the list has no element.
func (l List[T]) Empty() bool { return l.head == nil }

// Front returns the oldest node, or nil.
func (l List[T]) Front() *Node[T] { return l.head }

// First returns the oldest element, or nil.
func (l List[T]) First() *T {
	if l.head == nil {
		return nil
	}
	return l.head.Owner
}

// Last returns the newest element, or nil.
func (l List[T]) Last() *T {
	if l.head == nil {
		return nil
	}
	return l.head.prev.Owner
}

// After returns the node that follows n, or nil.
func (l List[T]) After(n *Node[T]) *Node[T] {
	if n.next == l.head {
		return nil
	}
	return n.next
}

// Before returns the node that n follows, or nil.
func (l List[T]) Before(n *Node[T]) *Node[T] {
	if n == l.head {
		return nil
	}
	return n.prev
}

// Insert adds owner, by its node n, in its place. It searches from both ends, because an element is
// nearly always either new or an old one that has come back.
func (l *List[T]) Insert(n *Node[T], owner *T, seq uint64) {
	n.Owner, n.seq = owner, seq
	next := l.head
	switch {
	case next == nil:
		n.next, n.prev, l.head = n, n, n
		return
	case seq < next.seq:
		l.head = n
	case seq < next.prev.seq:
		for back := next.prev; next.seq < seq; next, back = next.next, back.prev {
			if back.seq < seq {
				next = back.next
				break
			}
		}
	}
	n.next, n.prev = next, next.prev
	n.prev.next, next.prev = n, n
}

// Add puts an element at the end of a list that needs no sequence numbers, unless n is in it already.
func (l *List[T]) Add(n *Node[T], owner *T) {
	if !n.Listed() {
		l.Insert(n, owner, 0)
	}
}

// Merge moves the nodes of another list to their places in l. It passes only over
// those of l that are newer than the other's oldest.
func (l *List[T]) Merge(other *List[T]) {
	var newer List[T]
	for !other.Empty() {
		from := other
		if !l.Empty() && l.head.prev.seq > other.head.prev.seq {
			from = l
		}
		n := from.head.prev
		from.Remove(n)
		newer.Insert(n, n.Owner, n.seq)
	}
	for n := newer.head; n != nil; n = newer.head {
		newer.Remove(n)
		l.Insert(n, n.Owner, n.seq)
	}
}

// Remove takes n out.
func (l *List[T]) Remove(n *Node[T]) {
	if l.head == n {
		l.head = l.After(n)
	}
	n.prev.next, n.next.prev = n.next, n.prev
	n.next, n.prev = nil, nil
}

// All yields the elements, oldest first. Meanwhile the list may only grow at its end.
func (l List[T]) All(yield func(*T) bool) {
	for n := l.head; n != nil && yield(n.Owner); {
		n = l.After(n)
	}
}
