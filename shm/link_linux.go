package shm

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// maxQueues limits the queues in each direction. Further peers use the network.
	maxQueues = 1024
	// controlEvery is how often a busy link looks at its Unix sockets.
	controlEvery = 100 * time.Microsecond
)

// A link has a queue to each peer on this host that it sends to, a queue from
// each that sends to it, and the network link for the rest.
type link struct {
	udpx.Link // the network
	only      bool
	closed    bool
	host      *hostnet.Network

	context, contextOffset int

	sockets    hostnet.PollSet // has the listener and every connection
	listener   int
	mustAccept bool          // the listener is edge-triggered, and may have more
	now        clock.Instant // as of the last look at the clock
	controlDue clock.Instant

	rx receiving
	tx sending

	stats       udpx.LinkStats // of shared memory alone
	wakeups     uint64
	probesTaken uint64
	refused     uint64 // connections of other users, or past the limit
	damaged     uint64 // queues and hellos that made no sense
}

func open(network udpx.Link, cfg udpx.LinkConfig, only bool) (udpx.Link, error) {
	l := &link{Link: network, only: only, context: cfg.Context, contextOffset: cfg.ContextOffset}
	l.rx.probed = make(map[probe]*inbound)
	l.rx.byFD = make(map[int]*inbound)
	l.tx.byFD = make(map[int]*outbound)
	l.tx.routes = make(map[udpx.Route]choice)
	l.tx.local = network.Info().LocalAddr
	l.tx.maxNetwork = network.Info().MaxDatagram

	var err error
	l.listener, err = unix.Socket(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	name := socketName(l.tx.local, cfg.Context)
	err = cmp.Or(unix.Bind(l.listener, name), unix.Listen(l.listener, maxQueues), l.sockets.Add(l.listener, unix.EPOLLET))
	if err != nil {
		l.hangUp(l.listener)
		l.sockets.Close()
		return nil, fmt.Errorf("listen on %s: %w", name.Name, err)
	}
	l.host = hostnet.Current()
	return l, nil
}

// hangUp shuts fd down first, since a child between fork and exec may hold it open.
func (l *link) hangUp(fd int) {
	l.sockets.Remove(fd)
	_ = unix.Shutdown(fd, unix.SHUT_RDWR)
	_ = unix.Close(fd)
}

// control reads the clock and, if it is time, deals with peers that have come,
// rung or gone. It unmaps nothing that Recv has lent.
func (l *link) control() {
	l.now = clock.Now()
	if l.now < l.controlDue {
		return
	}
	l.controlDue = l.now.Add(controlEvery)
	for _, ev := range l.sockets.Ready(maxQueues) {
		fd := int(ev.Fd)
		if in := l.rx.byFD[fd]; in != nil {
			l.hear(in, ev.Events&(unix.EPOLLHUP|unix.EPOLLERR) != 0)
		} else if out := l.tx.byFD[fd]; out != nil {
			l.drop(out) // a reader never writes, so it has gone
		} else if fd == l.listener {
			l.mustAccept = true
		}
	}
	if l.mustAccept {
		l.accept()
	}
}

func (l *link) accept() {
	for range maxQueues + 1 { // a whole backlog
		fd, _, err := unix.Accept4(l.listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if err != nil {
			// Out of descriptors, say: try again with the next look.
			l.mustAccept = !errors.Is(err, unix.EAGAIN)
			return
		}
		if !sameUser(fd) || len(l.rx.byFD) >= maxQueues || l.sockets.Add(fd, 0) != nil {
			l.refused++
			l.hangUp(fd)
			continue
		}
		in := &inbound{fd: fd}
		l.rx.byFD[fd] = in
		l.hear(in, false)
	}
}

func (l *link) Arm(w *udpx.Waker) bool {
	if l.closed || !l.rx.sleep(w) {
		return true
	}
	l.controlDue, l.rx.networkDue = 0, 0
	return l.sockets.Arm(w.Watch) || !l.only && l.Link.Arm(w)
}

// Unwrap implements udpx.Wrapper. A link that has only shared memory never
// reads the network, so it must not offer that link's spare ports.
func (l *link) Unwrap() udpx.Link {
	if l.only {
		return nil
	}
	return l.Link
}

// Vacate hides that of the network's link, which must not vacate alone.
func (l *link) Vacate([]udpx.Route) (func(udpx.Route), error) {
	return nil, fmt.Errorf("peers in shared memory would not find the successor: %w", errors.ErrUnsupported)
}

func (l *link) Info() udpx.LinkInfo {
	info := l.Link.Info()
	info.Name, info.MaxDatagram = "shm", maxTrain
	info.RecvBuffer = min(info.RecvBuffer, capacity)
	if l.only {
		info.Fallback, info.Rails, info.GSO, info.GRO = "", nil, true, true
		info.RecvBuffer, info.RecvBufferAsked = capacity, capacity
	}
	return info
}

func (l *link) Stats() udpx.LinkStats {
	s := l.Link.Stats()
	s.RxPackets += l.stats.RxPackets - l.probesTaken
	s.RxBytes += l.stats.RxBytes - l.probesTaken*uint64(len(probe{}))
	s.RxCalls -= min(s.RxCalls, l.probesTaken)
	s.TxPackets += l.stats.TxPackets
	s.TxBytes += l.stats.TxBytes
	s.TxErrors += l.tx.refusals.Datagrams
	extra := map[string]uint64{
		"shm_rx_packets": l.stats.RxPackets,
		"shm_tx_packets": l.stats.TxPackets,
		"shm_rx_queues":  uint64(len(l.rx.byFD)),
		"shm_tx_queues":  uint64(len(l.tx.byFD)),
		"shm_wakeups":    l.wakeups,
		"shm_refused":    l.refused,
		"shm_damaged":    l.damaged,
	}
	maps.Copy(extra, s.Extra)
	s.Extra = extra
	return s
}

func (l *link) Close() error {
	if l.closed {
		return nil
	}
	l.closed = true
	l.hangUp(l.listener) // before the port is free, so that its next owner gets the name
	for _, in := range l.rx.byFD {
		l.remove(in)
	}
	l.rx.active, l.rx.probed = nil, nil
	for _, out := range l.tx.byFD {
		l.drop(out)
	}
	l.sockets.Close()
	l.host.Close()
	return l.Link.Close()
}
