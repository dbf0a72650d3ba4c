//go:build !linux

package udpx

// A spareWatch has nothing to do here: a portable socket has a goroutine that
// reads it, and asking it costs no system call.
type spareWatch struct{}

func (*spareWatch) add(*port) error                { return nil }
func (*spareWatch) remove(*port)                   {}
func (*spareWatch) ready(all []*port) []*port      { return all }
func (*spareWatch) arm(all []*port, w *Waker) bool { return armEach(all, w) }
func (*spareWatch) close()                         {}
