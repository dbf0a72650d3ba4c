package xsk

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// A Port is one endpoint's access to a pool. The caller makes one call at a time.
type Port struct {
	pool    *Pool
	index   int
	taken   bool
	sockets []*socket // those that receive, by queue
	poll    hostnet.PollSet
	polled  int // how many of the sockets are in it

	steered map[Destination]bool
	context Context

	rx receiver
	tx sender

	stats  stats
	before kernelStats // when the port was taken
}

// stats counts a port's work since it was taken.
type stats struct {
	kicks     uint64 // transmit system calls
	wakeups   uint64 // system calls for the fill ring
	busyPolls uint64 // system calls that ran the driver in search of frames
	joined    uint64 // frames that arrived in several chunks
	offloaded uint64 // frames whose checksum was left to the device
	busy      uint64 // kicks that left frames for later (EAGAIN)
	dropped   uint64 // frames that the device refused (EBUSY)
	down      uint64 // kicks while the interface was down (ENETDOWN)
	failed    uint64 // kicks that failed otherwise
}

// kernelStats is struct xdp_statistics, whose fields have these names.
type kernelStats [len(kernelNames)]uint64

var kernelNames = [...]string{
	"rx_dropped", "rx_invalid_descs", "tx_invalid_descs", "rx_ring_full", "rx_fill_ring_empty_descs", "tx_ring_empty_descs",
}

// openSockets gives the port the sockets that it does not have yet.
func (p *Port) openSockets() (err error) {
	cfg := &p.pool.cfg
	for id := len(p.sockets); id < cfg.Queues; id++ {
		s, err := p.pool.openSocket(id, unix.XDP_RX_RING, cfg.Rings[p.index])
		if err != nil {
			return err
		}
		if err := p.pool.filter.sockets.Put(uint32(p.index*cfg.Queues+id), uint32(s.fd)); err != nil {
			return fmt.Errorf("hand a socket to the XDP program: %w", err)
		}
		// SO_BUSY_POLL makes each kick run the driver's poll function once. SO_PREFER_BUSY_POLL
		// would stop a kick from waking the transmit side, so that nothing is sent on a NIC
		// that has a separate interrupt for it, as virtio_net and igb do.
		s.mayBusyPoll = !cfg.Generic && unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_BUSY_POLL, 1) == nil
		p.sockets = append(p.sockets, s)
	}
	if p.tx.socket != nil {
		return nil
	}
	// A receiving socket could send too, but the processor that delivers frames
	// writes to the kernel's record of it, and each send would wait to fetch that back.
	p.tx.socket, err = p.pool.openSocket(p.tx.queue, unix.XDP_TX_RING, txChunks)
	if err == nil {
		// In copy mode the kernel charges frames to the send buffer until the NIC is done
		// with them, and the usual default is full after a fifth of the transmit ring.
		hostnet.SetSendBuffer(p.tx.socket.fd, txChunks*cfg.Chunk)
	}
	return err
}

// Release ends the use of the port, and of the frames that it has lent.
func (p *Port) Release() {
	_ = p.Steer(nil, Context{}) // Only adding can fail.
	p.discard()
	p.poll.Close()
	p.taken, p.polled = false, 0
}

// FD returns the port's receiving socket on a queue.
func (p *Port) FD(queue int) int { return p.sockets[queue].fd }

// Arm has watch ask for a wake-up when any queue has a frame, and reports true if it
// could not. One descriptor serves them all, so that a sleep costs the same however many
// there are. It is made at the first call, since being watched slows a socket down a little.
func (p *Port) Arm(watch func(fd int, write bool) error) (failed bool) {
	for p.polled < len(p.sockets) && p.poll.Add(p.sockets[p.polled].fd, 0) == nil {
		p.polled++
	}
	return p.polled < len(p.sockets) || p.poll.Arm(watch)
}

// AddStats adds the port's counters to extra, under their names in LinkStats.Extra,
// and returns how many transmit calls it has made. It makes a system call for each queue.
func (p *Port) AddStats(extra map[string]uint64) (kicks uint64) {
	for i, n := range p.kernelStats() {
		extra["xdp_"+kernelNames[i]] += n - p.before[i]
	}
	extra["rx_wakeups"] += p.stats.wakeups
	extra["rx_busy_polls"] += p.stats.busyPolls
	extra["rx_multi_buffer"] += p.stats.joined
	extra["tx_checksum_offload"] += p.stats.offloaded
	extra["tx_eagain"] += p.stats.busy
	extra["tx_ebusy"] += p.stats.dropped
	extra["tx_enetdown"] += p.stats.down
	extra["tx_other_errors"] += p.stats.failed
	extra["tx_in_flight"] += uint64(p.InFlight())
	return p.stats.kicks
}

func (p *Port) kernelStats() (total kernelStats) {
	for _, s := range append(slices.Clip(p.sockets), p.tx.socket) {
		var one kernelStats
		_ = getsockopt(s.fd, unix.XDP_STATISTICS, &one) // cannot fail on an open socket
		for i, n := range one {
			total[i] += n
		}
	}
	return total
}
