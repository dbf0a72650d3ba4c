package stream

import "sync/atomic"

const (
	// firstWindow is what each side of a new connection may send. It is about
	// what TCP's buffers take at first, which programs that write before they
	// read rely on.
	firstWindow = 256 << 10
	// maxWindow covers 10 Gbit/s at a round trip of 20 ms.
	maxWindow = 32 << 20
	// windowBudget bounds the growth of all the windows of a transport.
	windowBudget = 512 << 20
)

// A window is the receiver's account of a connection. Its size is the sum of
// what the peer may still send, what waits for Read, and what is owed.
type window struct {
	size    int
	allowed int // bytes that the peer may still send
	owed    int // bytes that it could, if it were told
	read    int // bytes read since it last grew, counted up to its size
	// peerBlocked is set from when the peer has run out until it sends again.
	peerBlocked bool
}

// receive accounts for n bytes from the peer, and reports whether it may send them.
func (w *window) receive(n int) bool {
	if n > w.allowed {
		return false
	}
	w.allowed -= n
	w.peerBlocked = false
	return true
}

// consume accounts for n bytes that the program has read.
func (w *window) consume(n int) {
	w.owed += n
	w.read = min(w.read+n, w.size)
}

// growIfLimiting is called when nothing is left to read. If the peer has
// meanwhile been waiting for the window, then the window is what limits the
// rate, and it doubles. It takes only a share of the budget, so that some is
// left for the next connection, and the peer's word alone earns it nothing.
func (w *window) growIfLimiting(grown *atomic.Int64) {
	if !w.peerBlocked || w.read < w.size/2 {
		return
	}
	w.peerBlocked, w.read = false, 0
	for {
		used := grown.Load()
		more := min(w.size, maxWindow-w.size, int(windowBudget-used)/8)
		if grown.CompareAndSwap(used, used+int64(more)) {
			w.size += more
			w.owed += more
			return
		}
	}
}

// release gives the window's growth back to the budget.
func (w *window) release(grown *atomic.Int64) {
	grown.Add(int64(firstWindow - w.size))
	w.size, w.peerBlocked = firstWindow, false
}

// worthAMessage reports whether the peer should be told now.
func (w *window) worthAMessage() bool { return w.owed >= w.size/4 }

// worthAFrame reports whether it should be told in a message that is leaving
// anyway. Requests and replies thus never need a packet for the window alone.
func (w *window) worthAFrame() bool { return w.owed >= w.size/16 }

// renew returns how many more bytes to allow the peer.
func (w *window) renew() uint32 {
	n := w.owed
	w.allowed += n
	w.owed = 0
	return uint32(n)
}
