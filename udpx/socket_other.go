//go:build !linux

package udpx

import "slices"

func (cfg socketConfig) open() (socket, error) { return openPortable(cfg) }

// setLinuxOptions has nothing to do: only Linux delivers other sockets' groups.
func setLinuxOptions(uintptr, bool) {}

// grantedRecvBuffer returns the size that was set, since other systems refuse
// a size rather than reduce it.
func grantedRecvBuffer(_ uintptr, set int) int { return set }

// A spareWatch has nothing to do here: a portable socket has a goroutine that
// reads it, and asking it costs no system call.
type spareWatch struct{}

func (*spareWatch) add(*port) error           { return nil }
func (*spareWatch) remove(*port)              {}
func (*spareWatch) ready(all []*port) []*port { return all }

func (*spareWatch) arm(all []*port, w *Waker) bool {
	return slices.ContainsFunc(all, func(s *port) bool { return s.Arm(w) })
}
