//go:build !linux

package udpx

// A spareWatch has nothing to do here: a portable socket has a goroutine that
// reads it, and asking it costs no system call.
type spareWatch struct{}

func (*spareWatch) add(*spare) error                { return nil }
func (*spareWatch) remove(*spare)                   {}
func (*spareWatch) ready(all []*spare) []*spare     { return all }
func (*spareWatch) arm(all []*spare, w *Waker) bool { return armEach(all, w) }
func (*spareWatch) close()                          {}
