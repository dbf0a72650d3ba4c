package xsk

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A Port is one endpoint's access to a pool. The caller makes one call at a time.
type Port struct {
	pool    *Pool
	index   int
	taken   bool
	sockets []*socket // those that receive, by queue
	epoll   int       // watches all the sockets; -1 until WaitFD

	rx receiver
	tx sender

	stats  Stats
	before unix.XDPStatistics // the kernel's counts when the port was taken
}

// Stats counts a port's work since it was taken.
type Stats struct {
	unix.XDPStatistics
	Kicks     uint64 // transmit system calls
	Wakeups   uint64 // system calls for the fill ring
	BusyPolls uint64 // system calls that ran the driver in search of frames
	Joined    uint64 // frames that arrived in several chunks
	Offloaded uint64 // frames whose checksum was left to the device
	Busy      uint64 // kicks that left frames for later (EAGAIN)
	Dropped   uint64 // frames that the device refused (EBUSY)
	Down      uint64 // kicks while the interface was down (ENETDOWN)
	Failed    uint64 // kicks that failed otherwise
	InFlight  uint64 // transmit chunks that the kernel has now
}

func (p *Port) init(pool *Pool, index int) {
	p.pool, p.index, p.epoll = pool, index, -1
	p.tx.init(&pool.cfg, index)
}

// newReceiver returns an unbound socket for p to receive by on a queue.
func (p *Port) newReceiver(queue int) (*socket, error) {
	cfg := &p.pool.cfg
	s, err := newSocket(&p.pool.queues[queue])
	if err != nil {
		return nil, err
	}
	if err := makeRing(s.fd, &s.rx, unix.XDP_RX_RING, unix.XDP_PGOFF_RX_RING, s.offsets.Rx, cfg.Rings[p.index]); err != nil {
		s.close()
		return nil, err
	}
	if cfg.BusyPoll {
		s.allowBusyPoll()
	}
	return s, nil
}

// newSender returns an unbound socket for p to send by. A receiving socket could
// do that too, but the processor that delivers frames writes to the kernel's
// record of it, and each send would wait to fetch that back.
func (p *Port) newSender() (*socket, error) {
	s, err := newSocket(&p.pool.queues[p.tx.queue])
	if err != nil {
		return nil, err
	}
	if err := makeRing(s.fd, &s.tx, unix.XDP_TX_RING, unix.XDP_PGOFF_TX_RING, s.offsets.Tx, txChunks); err != nil {
		s.close()
		return nil, err
	}
	s.allowInFlight(txChunks * p.pool.cfg.Chunk)
	return s, nil
}

// allSockets returns the receiving sockets, and the sending one if it is open.
func (p *Port) allSockets() []*socket {
	if p.tx.socket == nil {
		return p.sockets
	}
	return append(slices.Clip(p.sockets), p.tx.socket)
}

func (p *Port) start() {
	if p.pool.cfg.MultiBuffer && p.rx.joined == nil {
		p.rx.joined = make([]byte, 0, joinRoom)
	}
	p.discard()
	p.taken, p.stats, p.before = true, Stats{}, p.kernelStats()
}

// Release ends the use of the port, and of the frames that it has lent.
func (p *Port) Release() {
	p.discard()
	p.closeEpoll()
	p.taken = false
}

// Index returns the port's number in its pool.
func (p *Port) Index() int { return p.index }

// FD returns the port's receiving socket on a queue.
func (p *Port) FD(queue int) int { return p.sockets[queue].fd }

// WaitFD returns a descriptor that is readable while any queue has a frame, so
// that a sleep costs the same however many queues there are. It is made at the
// first call, since being watched slows a socket down a little.
func (p *Port) WaitFD() (int, error) {
	if p.epoll >= 0 {
		return p.epoll, nil
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return -1, os.NewSyscallError("epoll_create1", err)
	}
	p.epoll = epoll
	for _, s := range p.sockets {
		if err := unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, s.fd, &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
			p.closeEpoll()
			return -1, os.NewSyscallError("epoll_ctl", err)
		}
	}
	return epoll, nil
}

func (p *Port) closeEpoll() {
	if p.epoll >= 0 {
		_ = unix.Close(p.epoll)
		p.epoll = -1
	}
}

// Stats returns the counters. It makes a system call for each queue.
func (p *Port) Stats() Stats {
	s, now := p.stats, p.kernelStats()
	s.InFlight = uint64(p.InFlight())
	total, before := fields(&now), fields(&p.before)
	for i, f := range fields(&s.XDPStatistics) {
		*f = *total[i] - *before[i]
	}
	return s
}

func (p *Port) kernelStats() (total unix.XDPStatistics) {
	for _, s := range p.allSockets() {
		var one unix.XDPStatistics
		_ = getsockopt(s.fd, unix.XDP_STATISTICS, &one) // cannot fail on an open socket
		for i, f := range fields(&one) {
			*fields(&total)[i] += *f
		}
	}
	return total
}

func fields(s *unix.XDPStatistics) [6]*uint64 {
	return [...]*uint64{
		&s.Rx_dropped, &s.Rx_invalid_descs, &s.Rx_ring_full,
		&s.Rx_fill_ring_empty_descs, &s.Tx_invalid_descs, &s.Tx_ring_empty_descs,
	}
}
