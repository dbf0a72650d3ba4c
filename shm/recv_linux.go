package shm

import (
	"errors"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// networkEvery is how often a quiet network is polled while queues are
	// active. One such poll costs as much as a round trip through memory.
	networkEvery = 25 * time.Microsecond
	// networkBusyFor is how long after its last packet it is polled every time.
	networkBusyFor = time.Millisecond
	// idleAfter is how long a queue is polled in vain before it must ring.
	idleAfter = 20 * time.Millisecond
	// maxStreak bounds how many times in a row the queues alone are served.
	maxStreak = 8
	// recvBudget bounds the bytes of one Recv, so that the writer gets its
	// chunks back while they are still in the cache.
	recvBudget = 128 << 10
)

// An inbound is a queue that a peer writes to.
type inbound struct {
	reader   // its mem is nil until the hello
	fd       int
	route    udpx.Route
	probedAt clock.Instant
	attached bool   // the queue has proved to be meant for this link
	active   bool   // it is in receiving.active
	ended    bool   // the writer has gone; what it wrote is still delivered
	broken   bool   // nothing more is delivered
	seen     uint64 // reader.read at the last sweep
}

// receiving is the state of Recv. Only active queues are polled; the others
// have been told to ring, so an idle peer costs nothing.
type receiving struct {
	byFD   map[int]*inbound
	probed map[probe]*inbound // those that are not attached
	active []*inbound
	turn   int // who goes first
	streak int
	waker  *udpx.Waker // whom Arm has promised a wake-up

	sweepDue     clock.Instant
	networkDue   clock.Instant
	networkUntil clock.Instant
}

func (l *link) Recv(pkts []udpx.Packet) (int, error) {
	rx := &l.rx
	if l.closed {
		return 0, net.ErrClosed
	}
	l.tx.unpolled = false
	if rx.streak < maxStreak {
		if n := l.scan(pkts); n > 0 {
			rx.streak++
			return n, nil
		}
	}
	rx.streak = 0
	l.control()
	if l.now >= rx.sweepDue {
		rx.sweep()
		l.abandonProbes()
		rx.sweepDue = l.now.Add(idleAfter)
	}
	if !l.only && (len(rx.active) == 0 || l.now >= rx.networkDue || l.now < rx.networkUntil) {
		rx.networkDue = l.now.Add(networkEvery)
		n, err := l.Link.Recv(pkts)
		if len(rx.probed) > 0 {
			n = len(slices.DeleteFunc(pkts[:n], l.takeProbe))
		}
		if n > 0 || err != nil {
			rx.networkUntil = l.now.Add(networkBusyFor)
			rx.streak = maxStreak - 1 // take turns
			return n, err
		}
	}
	return l.scan(pkts), nil
}

// scan takes from the active queues. Nothing may be on loan from them.
func (l *link) scan(pkts []udpx.Packet) (n int) {
	rx := &l.rx
	for i := 0; i < len(rx.active); i++ {
		in := rx.active[i]
		if in.finished() {
			l.remove(in)
			rx.active = slices.Delete(rx.active, i, i+1)
			i--
			continue
		}
		in.release()
	}

	budget := recvBudget
	for range rx.active {
		if n == len(pkts) || budget <= 0 {
			break
		}
		rx.turn++
		if rx.turn >= len(rx.active) {
			rx.turn = 0
		}
		in := rx.active[rx.turn]
		for left := in.backlog(); left > 0 && n < len(pkts) && budget > 0; left-- {
			p := &pkts[n]
			if in.next(p) != nil {
				in.broken = true
				l.damaged++
				break
			}
			p.Route = in.route
			l.stats.RxPackets += frame.Datagrams(len(p.Data), p.Segment)
			l.stats.RxBytes += uint64(len(p.Data))
			budget -= len(p.Data)
			n++
		}
	}
	return n
}

func (in *inbound) finished() bool { return in.broken || in.ended && in.backlog() == 0 }

// sweep stops polling the queues that have had nothing since the last sweep.
func (rx *receiving) sweep() {
	rx.active = slices.DeleteFunc(rx.active, func(in *inbound) bool {
		in.active = in.read != in.seen || in.ended || in.broken || in.backlog() > 0 || !in.sleep()
		in.seen = in.read
		return !in.active
	})
}

// sleep tells the active queues to ring, and reports whether there is no work.
// Polling leaves that in force, since the sleeper may be another goroutine.
func (rx *receiving) sleep(w *udpx.Waker) bool {
	rx.waker = w
	for _, in := range rx.active {
		if !in.sleep() || in.finished() {
			return false
		}
	}
	return true
}

// hear handles a hello, a ring or a hang-up.
func (l *link) hear(in *inbound, gone bool) {
	l.rx.wakeSleeper()
	if in.mem == nil && !l.greet(in) {
		return
	}
	var rung [1]byte
	if n, _ := unix.Read(in.fd, rung[:]); n == 0 || gone {
		in.ended = true
	}
	switch {
	case in.attached:
		l.rx.activate(in)
	case in.ended:
		l.sockets.Remove(in.fd) // It would report the hang-up without end.
	}
}

// wakeSleeper is for news that a sleeper may have missed, since it is consumed
// here, and a queue does not ring again until it is told to.
func (rx *receiving) wakeSleeper() {
	rx.waker.Wake()
	rx.waker = nil
}

func (rx *receiving) activate(in *inbound) {
	if !in.active {
		in.active, in.seen = true, in.read-1 // it survives the next sweep
		in.wake()
		rx.active = append(rx.active, in)
	}
}

// greet reports whether in now has its queue.
func (l *link) greet(in *inbound) bool {
	var err error
	in.mem, in.route, err = take(in.fd)
	switch {
	case errors.Is(err, unix.EAGAIN):
		return false
	case err != nil:
		l.damaged++
	case l.only:
		l.attach(in) // It never reads the network, where a probe would arrive.
	default:
		err = l.sendProbe(in)
	}
	if err != nil {
		l.remove(in)
	}
	return err == nil
}

// attach begins to read in's queue, and lets its writer know.
func (l *link) attach(in *inbound) {
	in.attached = true
	in.mem.header().attached.Store(1)
	l.reconsider(in.route.Peer)
	l.rx.wakeSleeper()
	l.rx.activate(in)
}

func (l *link) remove(in *inbound) {
	delete(l.rx.byFD, in.fd)
	l.hangUp(in.fd)
	_ = unix.Munmap(in.mem) // It refuses nil.
}
