package xsk

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

// A Pool is the frame memory of a NIC. Its ports may be used concurrently with
// each other; Take, Port.Release and Close are called one at a time.
type Pool struct {
	cfg    Config
	mem    []byte
	queues []queue

	// The sockets of a port stay open until the pool closes, for its next
	// user. The XDP program may deliver to a ring for a moment after its
	// user has left, and closing it would lose those chunks for good.
	ports []Port
}

// A queue is what the ports share on one of the NIC's queues.
//
// Each has a UMEM of its own. With one for all, the kernel would keep a record
// of every chunk for every queue, which on 64 queues outweighs the chunks.
type queue struct {
	mem []byte // the receive chunks, and then those of each port that sends here

	fillMu sync.Mutex
	fill   ring[uint64]
	fed    int // receive chunks that have been put into circulation

	doneMu    sync.Mutex
	done      ring[uint64]
	completed [][]uint64 // transmit chunks taken from done, by sender
}

// Open binds to every queue of a NIC, in the thread's network namespace.
func Open(cfg Config) (*Pool, error) {
	size := (cfg.Memory() + hugePage - 1) &^ (hugePage - 1)
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %d KiB of frame memory: %w", size>>10, err)
	}
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE) // without huge pages, each frame costs a TLB miss

	p := &Pool{cfg: cfg, mem: mem, queues: make([]queue, cfg.Queues), ports: make([]Port, len(cfg.Rings))}
	for i := range p.ports {
		p.ports[i].init(p, i)
	}
	for id := range p.queues {
		q, senders := &p.queues[id], cfg.senders(id)
		share := (cfg.RxChunks() + senders*txChunks) * cfg.Chunk
		q.mem, mem = mem[:share:share], mem[share:]
		q.completed = make([][]uint64, senders)
		for i := range q.completed {
			q.completed[i] = make([]uint64, 0, txChunks)
		}
		if err := p.openQueue(id); err != nil {
			p.Close()
			return nil, err
		}
	}
	return p, nil
}

// openQueue makes the first port's socket on a queue, which brings the memory
// and the rings that all ports share.
func (p *Pool) openQueue(id int) error {
	q, first := &p.queues[id], &p.ports[0]
	s, err := first.newReceiver(id)
	if err != nil {
		return err
	}
	first.sockets = append(first.sockets, s)

	err = s.register(q.mem, p.cfg.Chunk, p.cfg.ChecksumOffload)
	if errors.Is(err, unix.EINVAL) && p.cfg.ChecksumOffload {
		p.cfg.ChecksumOffload = false // the request needs Linux 6.11
		err = s.register(q.mem, p.cfg.Chunk, false)
	}
	if err != nil {
		return fmt.Errorf("lock %d KiB of frame memory: %w", p.cfg.Memory()>>10, err)
	}
	err = makeRing(s.fd, &q.fill, unix.XDP_UMEM_FILL_RING, unix.XDP_UMEM_PGOFF_FILL_RING, s.offsets.Fr, p.cfg.RxChunks())
	if err != nil {
		return err
	}
	err = makeRing(s.fd, &q.done, unix.XDP_UMEM_COMPLETION_RING, unix.XDP_UMEM_PGOFF_COMPLETION_RING, s.offsets.Cr, len(q.completed)*txChunks)
	if err != nil {
		return err
	}

	// A zero-copy driver wants all the chunks that it can get, and spins if it
	// finds none at the bind. In copy mode they are added as ports are opened,
	// because fewer chunks in circulation stay warmer in the cache.
	if p.cfg.ZeroCopy {
		p.feed(q, p.cfg.RxChunks())
	} else {
		p.feed(q, p.cfg.Spare+p.cfg.Rings[0])
	}

	if err := s.bind(&unix.SockaddrXDP{Flags: p.bindFlags(), Ifindex: uint32(p.cfg.Ifindex), QueueID: uint32(id)}); err != nil {
		return err
	}
	zeroCopy, err := s.zeroCopy()
	if err == nil && zeroCopy != p.cfg.ZeroCopy {
		err = fmt.Errorf("XDP_OPTIONS reports zero-copy %t on queue %d", zeroCopy, id)
	}
	return err
}

// bindFlags always names a mode. Left to choose, the kernel would fall back to
// copying without saying why.
func (p *Pool) bindFlags() uint16 {
	flags := uint16(unix.XDP_USE_NEED_WAKEUP)
	if p.cfg.ZeroCopy {
		flags |= unix.XDP_ZEROCOPY
	} else {
		flags |= unix.XDP_COPY
	}
	if p.cfg.MultiBuffer {
		flags |= unix.XDP_USE_SG
	}
	return flags
}

// feed puts up to n more of a queue's receive chunks into circulation.
func (p *Pool) feed(q *queue, n int) {
	q.fillMu.Lock()
	defer q.fillMu.Unlock()
	for end := min(q.fed+n, p.cfg.RxChunks()); q.fed < end; q.fed++ {
		q.fill.put(uint64(q.fed * p.cfg.Chunk))
	}
	q.fill.publish()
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

// Take returns the first unused port. The thread is in the pool's network
// namespace.
func (p *Pool) Take() (*Port, error) {
	for i := range p.ports {
		port := &p.ports[i]
		if port.taken {
			continue
		}
		if err := p.openSockets(port); err != nil {
			return nil, err
		}
		port.start()
		return port, nil
	}
	return nil, errors.New("every port is in use")
}

// openSockets gives a port the sockets that it does not have yet.
func (p *Pool) openSockets(port *Port) error {
	for id := len(port.sockets); id < len(p.queues); id++ {
		s, err := port.newReceiver(id)
		if err != nil {
			return err
		}
		if err := p.join(s, id); err != nil {
			return err
		}
		port.sockets = append(port.sockets, s)
		p.feed(&p.queues[id], p.cfg.Rings[port.index])
	}
	if port.tx.socket != nil {
		return nil
	}
	s, err := port.newSender()
	if err != nil {
		return err
	}
	if err := p.join(s, port.tx.queue); err != nil {
		return err
	}
	port.tx.socket = s
	return nil
}

// join binds s to a queue, where it shares the first port's memory. If that
// fails, it closes s.
func (p *Pool) join(s *socket, id int) error {
	err := s.bind(&unix.SockaddrXDP{
		Flags: unix.XDP_SHARED_UMEM, SharedUmemFD: uint32(p.ports[0].sockets[id].fd),
		Ifindex: uint32(p.cfg.Ifindex), QueueID: uint32(id),
	})
	if err != nil {
		s.close()
	}
	return err
}

// chunkOf returns the start of the chunk that addr is in.
func (p *Pool) chunkOf(addr uint64) uint64 { return addr &^ uint64(p.cfg.Chunk-1) }

// Close frees the pool. Its ports and their frames must not be used again.
func (p *Pool) Close() {
	for id := range p.queues {
		p.queues[id].fill.unmap()
		p.queues[id].done.unmap()
	}
	// Each close waits for an RCU grace period, which they can share.
	var wg sync.WaitGroup
	for i := range p.ports {
		for _, s := range p.ports[i].allSockets() {
			wg.Go(s.close)
		}
	}
	wg.Wait()
	_ = unix.Munmap(p.mem)
}

// ceilPow2 returns the least power of two that is at least n.
func ceilPow2(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }
