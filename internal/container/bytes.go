package container

import "math/bits"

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
