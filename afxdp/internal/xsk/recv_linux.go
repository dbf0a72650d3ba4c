package xsk

import "golang.org/x/sys/unix"

const (
	// joinRoom is how many bytes of multi-buffer frames one Recv can return.
	joinRoom = 256 << 10

	// wakeAfter is how many chunks go back to a driver that has run short
	// before a system call tells it so. It cannot stall meanwhile: it has
	// Config.Spare chunks to receive into, and looks for more after each frame.
	wakeAfter = 64
)

// A receiver is the receiving side of a port.
type receiver struct {
	turn    int       // the queue that Recv looks at first
	lenders []*socket // those whose frames the caller has
	latest  *socket   // the last that had a frame
	joined  []byte    // copies of the lent frames that came in several chunks
}

// Capacity returns how many frames of the given length can wait on one queue.
func (p *Port) Capacity(length int) int {
	ring := p.pool.cfg.Rings[p.index]
	if !p.pool.cfg.MultiBuffer {
		return ring
	}
	return ring / ((length + MinPart - 1) / MinPart)
}

// Readable reports whether Recv has a frame.
func (p *Port) Readable() bool {
	for _, s := range p.sockets {
		if s.ring.ready() > 0 {
			return true
		}
	}
	return false
}

// Recv lends received frames until Refill, and returns how many it put in dst.
// The queues take turns to go first.
func (p *Port) Recv(dst [][]byte) (n int) {
	queue := p.rx.turn
	for range p.sockets {
		s := p.sockets[queue]
		queue++
		if queue == len(p.sockets) {
			queue = 0
		}
		if s.ring.ready() == 0 {
			continue
		}
		p.rx.turn, p.rx.latest = queue, s
		p.rx.lenders = append(p.rx.lenders, s)
		n += p.recvFrom(s, dst[n:])
		if n == len(dst) {
			break
		}
	}
	return n
}

// recvFrom leaves the entries in the ring until Refill. So the ring's size
// bounds all that the port holds, and the other ports can count on the rest.
func (p *Port) recvFrom(s *socket, dst [][]byte) (n int) {
	for waiting := s.ring.ready(); waiting > 0 && n < len(dst); n++ {
		parts, length := s.nextFrame(waiting)
		switch {
		case parts == 1:
			dst[n] = s.take()
		case parts > 1 && length <= cap(p.rx.joined)-len(p.rx.joined):
			start := len(p.rx.joined)
			for range parts {
				p.rx.joined = append(p.rx.joined, s.take()...)
			}
			dst[n] = p.rx.joined[start:]
			p.stats.joined++
		default:
			return n
		}
		waiting -= parts
	}
	return n
}

// nextFrame measures the first frame among the waiting entries of the receive
// ring. It returns no parts if the frame does not end there.
func (s *socket) nextFrame(waiting int) (parts, length int) {
	for i := range waiting {
		d := s.ring.peek(i)
		length += int(d.Len)
		if d.Options&unix.XDP_PKT_CONTD == 0 {
			return i + 1, length
		}
	}
	return 0, 0
}

// take returns the bytes of the next entry of the receive ring.
func (s *socket) take() []byte {
	d := s.ring.peek(0)
	s.ring.next++
	return s.queue.mem[d.Addr:][:d.Len]
}

// Refill gives the lent frames back to the queues that they came from.
func (p *Port) Refill() {
	for _, s := range p.rx.lenders {
		p.refill(s)
	}
	p.rx.lenders, p.rx.joined = p.rx.lenders[:0], p.rx.joined[:0]
}

func (p *Port) refill(s *socket) {
	q, first := s.queue, s.ring.consumer.Load()
	q.fillMu.Lock()
	for i := first; i != s.ring.next; i++ {
		q.fill.put(p.pool.chunkOf(s.ring.at(i).Addr))
	}
	q.fill.publish()
	q.fillMu.Unlock()
	s.ring.release()

	s.refilled += int(s.ring.next - first)
	if s.refilled < wakeAfter {
		return
	}
	s.refilled = 0
	if p.pool.cfg.ZeroCopy && q.fill.needsWakeup() {
		p.stats.wakeups++
		s.runReceiver()
	}
}

// BusyPoll runs the driver on this thread, if it allows, for the queue that last had a frame.
// That saves the wait for an interrupt, which a NIC may hold back for tens of microseconds.
func (p *Port) BusyPoll() {
	if s := p.rx.latest; s != nil && s.canBusyPoll() {
		p.stats.busyPolls++
		s.runReceiver()
	}
}

// discard empties the receive rings.
func (p *Port) discard() {
	p.Refill()
	for _, s := range p.sockets {
		s.ring.next += uint32(s.ring.ready())
		p.refill(s)
	}
}
