// Package container has the generic collections that the data path shares.
package container

// A Ring is a first-in, first-out queue that grows on demand. The zero value
// is empty and holds no memory.
type Ring[T any] struct {
	slots []T // its length is zero or a power of two
	head  int
	n     int
}

// Len returns the number of elements.
func (r *Ring[T]) Len() int { return r.n }

// At returns the i-th element from the front. The pointer is good until the
// ring next grows.
func (r *Ring[T]) At(i int) *T { return &r.slots[(r.head+i)&(len(r.slots)-1)] }

// Push adds a zero element at the back and returns it.
func (r *Ring[T]) Push() *T {
	if r.n == len(r.slots) {
		r.Grow(1)
	}
	return r.PushGrown()
}

// PushGrown is Push after Grow has made room. Unlike Push, it is inlined.
func (r *Ring[T]) PushGrown() *T {
	r.n++
	return r.At(r.n - 1)
}

// Pop removes the front element.
func (r *Ring[T]) Pop() { r.PopFront(1) }

// PopBack removes the element that was added last.
func (r *Ring[T]) PopBack() {
	var zero T
	r.n--
	*r.At(r.n) = zero
}

// PushSome adds between one and n zero elements at the back, as many as lie
// side by side, and returns them.
func (r *Ring[T]) PushSome(n int) []T {
	if r.n+n > len(r.slots) {
		r.Grow(n)
	}
	at := (r.head + r.n) & (len(r.slots) - 1)
	n = min(n, len(r.slots)-at)
	r.n += n
	return r.slots[at : at+n]
}

// Front returns the first elements, as many as lie side by side.
func (r *Ring[T]) Front() []T { return r.slots[r.head:min(r.head+r.n, len(r.slots))] }

// PopFront removes the first n of the elements that Front returns.
func (r *Ring[T]) PopFront(n int) {
	if n == 1 { // This spares a call into the runtime, as do the same cases below.
		var zero T
		r.slots[r.head] = zero
	} else {
		clear(r.slots[r.head : r.head+n])
	}
	r.head = (r.head + n) & (len(r.slots) - 1)
	r.n -= n
	if r.n == 0 {
		r.head = 0 // keep to the slots that are in the cache
	}
}

// Append adds all of src at the back.
func (r *Ring[T]) Append(src []T) {
	if len(src) == 1 {
		*r.Push() = src[0]
		return
	}
	for len(src) > 0 {
		src = src[copy(r.PushSome(len(src)), src):]
	}
}

// Drain moves all of src to the back. If r is empty and there is much to move,
// the two only trade slots. So a src that is little used stays small.
func (r *Ring[T]) Drain(src *Ring[T]) {
	if r.n == 0 && src.n >= 32 {
		*r, *src = *src, *r
		return
	}
	for src.n > 0 {
		part := src.Front()
		r.Append(part)
		src.PopFront(len(part))
	}
}

// Take moves elements from the front into dst and returns how many.
func (r *Ring[T]) Take(dst []T) (n int) {
	if r.n == 1 && len(dst) > 0 {
		dst[0] = r.slots[r.head]
		r.PopFront(1)
		return 1
	}
	for n < len(dst) && r.n > 0 {
		k := copy(dst[n:], r.Front())
		r.PopFront(k)
		n += k
	}
	return n
}

// Grow makes room for n more elements.
func (r *Ring[T]) Grow(n int) {
	if r.n+n <= len(r.slots) {
		return
	}
	size := max(len(r.slots), 2)
	for size < r.n+n {
		size *= 2
	}
	slots := make([]T, size)
	k := copy(slots[:r.n], r.slots[r.head:])
	copy(slots[k:r.n], r.slots)
	r.slots, r.head = slots, 0
}

// Trim gives up the memory of an empty ring.
func (r *Ring[T]) Trim() {
	if r.n == 0 {
		*r = Ring[T]{}
	}
}

// Reset drops every element, and the memory.
func (r *Ring[T]) Reset() { *r = Ring[T]{} }
