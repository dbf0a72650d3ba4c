package container

import "math/bits"

// A Pool is a free list for one owner. Unlike sync.Pool it takes no locks and
// survives garbage collection, so the steady state never allocates.
type Pool[T any] struct{ free []*T }

// poolLimit bounds what a past burst leaves behind.
const poolLimit = 8192

// Get returns a value as it was last Put, or a zero one.
func (p *Pool[T]) Get() *T {
	n := len(p.free) - 1
	if n < 0 {
		return new(T)
	}
	v := p.free[n]
	p.free[n] = nil
	p.free = p.free[:n]
	return v
}

// Keep keeps v for a later Get.
func (p *Pool[T]) Keep(v *T) { p.free = append(p.free, v) }

// Put is Keep, unless the pool has plenty.
func (p *Pool[T]) Put(v *T) {
	if len(p.free) < poolLimit {
		p.Keep(v)
	}
}

// Bytes is a free list of byte slices for one owner, in power-of-two sizes.
type Bytes struct {
	free [maxClass + 1][][]byte
	kept int
}

const (
	minClass  = 6
	maxClass  = 20
	keptLimit = 8 << 20
)

// Get returns n bytes with arbitrary contents.
func (p *Bytes) Get(n int) []byte {
	if n == 0 {
		return nil
	}
	class := max(bits.Len(uint(n-1)), minClass)
	if class > maxClass {
		return make([]byte, n)
	}
	free := p.free[class]
	if len(free) == 0 {
		return make([]byte, n, 1<<class)
	}
	b := free[len(free)-1]
	free[len(free)-1] = nil
	p.free[class] = free[:len(free)-1]
	p.kept -= cap(b)
	return b[:n]
}

// Put takes back a slice that Get returned.
func (p *Bytes) Put(b []byte) {
	if cap(b) == 0 || cap(b) > 1<<maxClass || p.kept >= keptLimit {
		return
	}
	class := bits.Len(uint(cap(b) - 1))
	p.free[class] = append(p.free[class], b)
	p.kept += cap(b)
}
