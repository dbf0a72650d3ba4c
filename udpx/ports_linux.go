package udpx

import (
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/progress"
)

// A spareWatch finds the spare ports that have something to read. The portable
// path has no need of it.
type spareWatch struct {
	hostnet.PollSet
	byFD  container.Map[int32, *port]
	found []*port
}

func (v *spareWatch) add(s *port) error {
	l, ok := s.socket.(*socketLink)
	if !ok {
		return nil
	}
	v.byFD.Set(int32(l.fd), s)
	return v.Add(l.fd, 0)
}

func (v *spareWatch) remove(s *port) {
	if l, ok := s.socket.(*socketLink); ok {
		v.Remove(l.fd)
		v.byFD.Delete(int32(l.fd))
	}
	if v.byFD.Len() == 0 {
		v.Close()
	}
}

// ready returns the spares that Recv should ask.
func (v *spareWatch) ready(all []*port) []*port {
	if v.byFD.Len() == 0 {
		return all
	}
	v.found = v.found[:0]
	for _, event := range v.Ready(len(all)) {
		s := v.byFD.Get(event.Fd)
		if event.Events&unix.EPOLLERR != 0 {
			s.socket.(*socketLink).readErrors(int(event.Fd))
		}
		v.found = append(v.found, s)
	}
	return v.found
}

// arm reports true if the spares have work, or cannot be waited for.
func (v *spareWatch) arm(all []*port, w *Waker) (ready bool) {
	for _, s := range all {
		if (v.byFD.Len() == 0 || s.unsent) && s.Arm(w) {
			return true
		}
	}
	return v.Arm((*progress.Parker)(w).Follow)
}
