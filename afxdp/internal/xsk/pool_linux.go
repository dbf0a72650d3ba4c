package xsk

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

// A Pool is the frame memory and the program of a NIC. Its ports may be used
// concurrently with each other; Take, Port.Release and Close are called one at a time.
type Pool struct {
	cfg    Config
	mem    []byte
	queues []queue
	filter filter

	// The sockets of a port stay open until the pool closes, for its next
	// user. The XDP program may deliver to a ring for a moment after its
	// user has left, and closing it would lose those chunks for good.
	ports   []*Port
	sockets []*socket
}

// A queue is what the ports share on one of the NIC's queues.
//
// Each has a UMEM of its own. With one for all, the kernel would keep a record
// of every chunk for every queue, which on 64 queues outweighs the chunks.
type queue struct {
	mem   []byte  // the receive chunks, and then those of each port that sends here
	owner *socket // the first, which has brought the memory and the two rings

	fillMu sync.Mutex
	fill   ring[uint64]

	doneMu    sync.Mutex
	done      ring[uint64]
	completed [][]uint64 // transmit chunks taken from done, by sender
}

// Open loads the program and binds to every queue of a NIC, in the thread's network namespace.
func Open(cfg Config) (*Pool, error) {
	size := (cfg.Memory() + hugePage - 1) &^ (hugePage - 1)
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %d KiB of frame memory: %w", size>>10, err)
	}
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE) // without huge pages, each frame costs a TLB miss

	p := &Pool{cfg: cfg, mem: mem, queues: make([]queue, cfg.Queues), ports: make([]*Port, len(cfg.Rings))}
	for i := range p.ports {
		p.ports[i] = &Port{pool: p, index: i, steered: make(map[Destination]bool), tx: newSender(&cfg, i)}
	}
	for id := range p.queues {
		q, senders := &p.queues[id], cfg.senders(id)
		share := (cfg.RxChunks() + senders*txChunks) * cfg.Chunk
		q.mem, mem = mem[:share:share], mem[share:]
		q.completed = make([][]uint64, senders)
		for i := range q.completed {
			q.completed[i] = make([]uint64, 0, txChunks)
		}
	}
	if err := p.filter.load(cfg); err != nil {
		p.Close()
		return nil, fmt.Errorf("%w: %w", ErrLoad, err)
	}
	if err := p.ports[0].openSockets(); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// openSocket returns a socket that is bound to a queue, with a ring of that kind and size.
func (p *Pool) openSocket(id, kind, size int) (*socket, error) {
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("make an AF_XDP socket: %w", err)
	}
	s := &socket{fd: fd, queue: &p.queues[id]}
	addr := unix.SockaddrXDP{Ifindex: uint32(p.cfg.Ifindex), QueueID: uint32(id)}
	err = s.ring.open(fd, kind, size)
	switch {
	case err != nil:
	case s.queue.owner == nil:
		err = p.bindFirst(s, addr)
	default:
		addr.Flags, addr.SharedUmemFD = unix.XDP_SHARED_UMEM, uint32(s.queue.owner.fd)
		err = s.bind(&addr)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	p.sockets = append(p.sockets, s)
	return s, nil
}

// bindFirst makes s the owner of its queue.
func (p *Pool) bindFirst(s *socket, addr unix.SockaddrXDP) error {
	q := s.queue
	q.owner = s
	err := s.register(q.mem, p.cfg.Chunk, p.cfg.ChecksumOffload)
	if errors.Is(err, unix.EINVAL) && p.cfg.ChecksumOffload {
		p.cfg.ChecksumOffload = false // the request needs Linux 6.11
		err = s.register(q.mem, p.cfg.Chunk, false)
	}
	if err != nil {
		return fmt.Errorf("lock %d KiB of frame memory: %w", p.cfg.Memory()>>10, err)
	}
	if err := q.fill.open(s.fd, unix.XDP_UMEM_FILL_RING, p.cfg.RxChunks()); err != nil {
		return err
	}
	if err := q.done.open(s.fd, unix.XDP_UMEM_COMPLETION_RING, len(q.completed)*txChunks); err != nil {
		return err
	}

	// A zero-copy driver spins if it finds no chunks at the bind.
	for i := range p.cfg.RxChunks() {
		q.fill.put(uint64(i * p.cfg.Chunk))
	}
	q.fill.publish()

	// The mode is always named. Left to choose, the kernel would fall back to
	// copying without saying why.
	addr.Flags = unix.XDP_USE_NEED_WAKEUP | unix.XDP_COPY
	if p.cfg.ZeroCopy {
		addr.Flags = unix.XDP_USE_NEED_WAKEUP | unix.XDP_ZEROCOPY
	}
	if p.cfg.MultiBuffer {
		addr.Flags |= unix.XDP_USE_SG
	}
	if err := s.bind(&addr); err != nil {
		return err
	}
	var options uint32
	err = getsockopt(s.fd, unix.XDP_OPTIONS, &options)
	if zeroCopy := options&unix.XDP_OPTIONS_ZEROCOPY != 0; err == nil && zeroCopy != p.cfg.ZeroCopy {
		err = fmt.Errorf("XDP_OPTIONS reports zero-copy %t on queue %d", zeroCopy, addr.QueueID)
	}
	return err
}

// Free returns how many ports are unused.
func (p *Pool) Free() (n int) {
	for i := range p.ports {
		if !p.ports[i].taken {
			n++
		}
	}
	return n
}

// Take returns the first unused port, of which there must be one. The thread is
// in the pool's network namespace.
func (p *Pool) Take() (*Port, error) {
	port := p.ports[slices.IndexFunc(p.ports, func(port *Port) bool { return !port.taken })]
	if err := port.openSockets(); err != nil {
		return nil, err
	}
	if p.cfg.MultiBuffer && port.rx.joined == nil {
		port.rx.joined = make([]byte, 0, joinRoom)
	}
	port.discard()
	port.taken, port.stats, port.before = true, stats{}, port.kernelStats()
	return port, nil
}

// chunkOf returns the start of the chunk that addr is in.
func (p *Pool) chunkOf(addr uint64) uint64 { return addr &^ uint64(p.cfg.Chunk-1) }

// Close frees the pool. Its ports and their frames must not be used again.
func (p *Pool) Close() {
	p.filter.close()
	for id := range p.queues {
		p.queues[id].fill.unmap()
		p.queues[id].done.unmap()
	}
	// Each close waits for an RCU grace period, which they can share.
	var wg sync.WaitGroup
	for _, s := range p.sockets {
		wg.Go(s.close)
	}
	wg.Wait()
	_ = unix.Munmap(p.mem)
}
