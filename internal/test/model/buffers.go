package model

import (
	"bytes"
	"sync"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

const maxSize = 1 << 20

var (
	noise = sync.OnceValue(func() []byte { return rxdtest.Pattern(0, 2*maxSize) })
	// poison fills each buffer that the endpoint has no right to. A late read
	// of it then shows at the peer, and a late write at the end of the run.
	poison = bytes.Repeat([]byte{0xee}, maxSize)
)

// content returns n random bytes that depend on id. They must not be changed.
func content(id, n int) []byte { return noise()[id*4099%maxSize:][:n:n] }

func poisoned(n int) []byte { return bytes.Clone(poison[:n]) }

func isPoison(b []byte) bool { return bytes.Equal(b, poison[:len(b)]) }

// edges are the sizes near which the protocol changes its ways.
var edges = []int{0, 1150, 1430, 4096, 8192, 10_000, 64 << 10, 100_000, 256 << 10}

// size returns a length for an operation.
func (w *world) size() int {
	n := w.rand.IntN(200)
	switch w.rand.IntN(8) {
	case 0, 1:
		n = w.rand.IntN(5000)
	case 2:
		n = max(0, pick(w, edges...)+pick(w, 0, 1, w.rand.IntN(80)-40))
	case 3:
		n = w.rand.IntN(w.largest)
	}
	if n > min(w.largest, w.bytesLeft) {
		return n % 300
	}
	w.bytesLeft -= n
	return n
}

// cut splits n into the given number of lengths, some of which may be zero.
func (w *world) cut(n, parts int) []int {
	lengths := make([]int, parts)
	for i := range parts - 1 {
		lengths[i] = w.rand.IntN(n + 1)
		n -= lengths[i]
	}
	lengths[parts-1] = n
	return lengths
}

// lend gives buf to o, at times in several pieces.
func (w *world) lend(o *op, buf []byte) {
	o.buf = buf
	if o.Flags&rxd.MultiRecv != 0 || w.chance(0.8) {
		o.Buf = buf
		return
	}
	for _, n := range w.cut(len(buf), 2+w.rand.IntN(3)) {
		o.Bufs, buf = append(o.Bufs, buf[:n:n]), buf[n:]
	}
}
