package udpx

import "golang.org/x/sys/unix"

// A spareWatch finds the spare ports that have something to read. The portable
// path has no need of it.
type spareWatch struct {
	sockets pollSet
	byFD    map[int32]*port
	found   []*port
}

func (v *spareWatch) add(s *port) error {
	l, ok := s.socket.(*socketLink)
	if !ok {
		return nil
	}
	if err := v.sockets.add(l.fd); err != nil {
		return err
	}
	if v.byFD == nil {
		v.byFD = make(map[int32]*port)
	}
	v.byFD[int32(l.fd)] = s
	return nil
}

func (v *spareWatch) remove(s *port) {
	if l, ok := s.socket.(*socketLink); ok {
		v.sockets.remove(l.fd)
		delete(v.byFD, int32(l.fd))
	}
}

// ready returns the spares that Recv should ask.
func (v *spareWatch) ready(all []*port) []*port {
	if v.byFD == nil {
		return all
	}
	v.found = v.found[:0]
	for _, event := range v.sockets.ready(len(all)) {
		s := v.byFD[event.Fd]
		if l := s.socket.(*socketLink); event.Events&unix.EPOLLERR != 0 && l.icmp != nil {
			l.readErrors(l.fd)
		}
		v.found = append(v.found, s)
	}
	return v.found
}

func (v *spareWatch) arm(all []*port, w *Waker) (ready bool) {
	if v.byFD == nil {
		return armEach(all, w)
	}
	for _, s := range all {
		if s.unsent && w.Watch(s.socket.(*socketLink).fd, true) != nil {
			return true
		}
	}
	return v.sockets.arm(w)
}

func (v *spareWatch) close() {
	v.sockets.close()
	*v = spareWatch{}
}
