package capture

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// One batch fills while the other is written.
	maxBatchBytes  = 16 << 20
	maxBatchTrains = 1 << 16

	// writePause lets a batch gather, so that an endpoint does not pay for
	// waking the writer on every packet.
	writePause = time.Millisecond
)

// A Tap is a [udpx.Driver] that records, as pcapng, every datagram that the
// links of another driver send and receive. It makes up the Ethernet, IP and
// UDP headers, and writes each datagram of a train on its own.
//
// An endpoint only copies its datagrams to a queue, which a goroutine writes
// out. When the queue is full, or after a write has failed, they are left out
// of the capture and counted; the endpoint never waits.
//
// A Tap is safe for concurrent use, and may serve several endpoints.
type Tap struct {
	driver udpx.Driver
	writer sync.WaitGroup

	mu     sync.Mutex
	work   sync.Cond // the queue has some, or the tap is closed
	queue  batch
	stats  TapStats
	closed bool
	err    error
}

// TapStats count datagrams. Those still in the queue are in neither field.
type TapStats struct {
	Written uint64
	Dropped uint64 // because the writer was too slow, or had failed
}

// A batch holds copies of trains, back to back in data.
type batch struct {
	trains    []train
	data      []byte
	datagrams uint64
}

type train struct {
	link         *source
	time         time.Time
	src, dst     netip.AddrPort
	len, segment int
	ecn          udpx.ECN
}

func (t *train) datagrams() uint64 { return frame.Datagrams(t.len, t.segment) }

// A source is a link, as an interface in the file. Two links may have the same
// name, so sources are compared by pointer.
type source struct{ name string }

// NewTap returns a tap that wraps driver, or kernel sockets if that is nil.
// It writes to w until [Tap.Close].
func NewTap(driver udpx.Driver, w io.Writer) *Tap {
	if driver == nil {
		driver = udpx.Sockets{}
	}
	t := &Tap{driver: driver}
	t.work.L = &t.mu
	t.writer.Go(func() { t.run(w) })
	return t
}

// Open opens a link of the wrapped driver. The link's statistics gain the
// counter "tap_dropped", which is TapStats.Dropped.
func (t *Tap) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	inner, err := t.driver.Open(cfg)
	if err != nil {
		return nil, err
	}
	info := inner.Info()
	return &tapLink{
		Link: inner, tap: t, source: &source{info.Name + " " + info.LocalAddr.String()},
		info: info, learned: container.Recent[netip.Addr, netip.Addr]{Limit: maxLearned},
	}, nil
}

// Stats returns the counts so far.
func (t *Tap) Stats() TapStats {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.stats
}

// Close ends the capture, waits until the queue is written, and returns the
// first error from the writer, which it does not close. Links that are still
// open go on working, unrecorded.
func (t *Tap) Close() error {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	t.work.Signal()
	t.writer.Wait()
	if t.err != nil {
		return fmt.Errorf("write capture: %w", t.err)
	}
	return nil
}

// record queues a copy of a train.
func (t *Tap) record(tr train, data []byte) {
	tr.len, tr.segment = len(data), cmp.Or(tr.segment, len(data), 1)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch q := &t.queue; {
	case t.closed:
	case t.err != nil || len(q.data)+len(data) > maxBatchBytes || len(q.trains) == maxBatchTrains:
		t.stats.Dropped += tr.datagrams()
	default:
		q.trains, q.data = append(q.trains, tr), append(q.data, data...)
		q.datagrams += tr.datagrams()
		t.work.Signal()
	}
}

// run writes batches until the tap is closed. If writing one fails at any point, all of it counts as dropped.
func (t *Tap) run(w io.Writer) {
	file := &fileWriter{out: bufio.NewWriterSize(w, 256<<10), ifaces: make(map[*source]int)}
	var b batch
	for closed := false; !closed; {
		t.mu.Lock()
		for len(t.queue.trains) == 0 && !t.closed {
			t.work.Wait()
		}
		b, t.queue = t.queue, batch{trains: b.trains[:0], data: b.data[:0]}
		dropped := t.stats.Dropped
		closed = t.closed
		t.mu.Unlock()

		err := file.write(&b, dropped)

		t.mu.Lock()
		t.err = err
		if err != nil {
			t.stats.Dropped += b.datagrams
		} else {
			t.stats.Written += b.datagrams
		}
		t.mu.Unlock()
		if !closed && len(b.data) < maxBatchBytes/16 {
			time.Sleep(writePause)
		}
	}
}

// maxLearned bounds a link's table of local addresses.
const maxLearned = 4096

// A tapLink passes every call on, and records what goes by.
type tapLink struct {
	udpx.Link
	tap    *Tap
	source *source
	info   udpx.LinkInfo

	// learned has the address at which each peer last reached a link that is
	// bound to a wildcard.
	learned container.Recent[netip.Addr, netip.Addr]

	// The last reservation.
	route udpx.Route
	room  []byte
	size  int
}

// Unwrap implements udpx.Wrapper.
func (l *tapLink) Unwrap() udpx.Link { return l.Link }

func (l *tapLink) Recv(pkts []udpx.Packet) (int, error) {
	n, err := l.Link.Recv(pkts)
	if n == 0 {
		return n, err
	}
	// The time is that of the poll. Taking off the packet's Age would give the
	// time of arrival, but would put the file out of order.
	now := time.Now()
	for i := range pkts[:n] {
		p := &pkts[i]
		if r := &p.Route; !specified(l.info.LocalAddr.Addr()) && specified(r.Local) && !r.Local.IsMulticast() {
			l.learned.Put(r.Peer.Addr(), r.Local)
		}
		l.tap.record(train{link: l.source, time: now, src: p.Route.Peer, dst: l.local(&p.Route), segment: p.Segment, ecn: p.ECN}, p.Data)
	}
	return n, err
}

func (l *tapLink) Reserve(r *udpx.Route, size int) []byte {
	l.route, l.size = *r, size
	l.room = l.Link.Reserve(r, size)
	return l.room
}

func (l *tapLink) Commit(t udpx.Train) {
	l.tap.record(train{link: l.source, time: time.Now(), src: l.local(&l.route), dst: l.route.Peer, segment: l.size, ecn: t.ECN}, l.room[:t.Len])
	l.Link.Commit(t)
}

func (l *tapLink) Stats() udpx.LinkStats {
	s := l.Link.Stats()
	extra := map[string]uint64{"tap_dropped": l.tap.Stats().Dropped}
	maps.Copy(extra, s.Extra)
	s.Extra = extra
	return s
}

func specified(a netip.Addr) bool { return a.IsValid() && !a.IsUnspecified() }

// local returns our end of r. Where the system chooses the address, that is
// the unspecified one until the peer has answered.
func (l *tapLink) local(r *udpx.Route) netip.AddrPort {
	bound, peer := l.info.LocalAddr, r.Peer.Addr()
	if int(r.Rail) < len(l.info.Rails) {
		bound = l.info.Rails[r.Rail]
	}
	ip := r.Local
	if !specified(ip) {
		ip = bound.Addr()
	}
	if !specified(ip) {
		ip, _ = l.learned.Get(peer)
	}
	if !specified(ip) || ip.Is4() != peer.Is4() {
		ip = netip.IPv6Unspecified()
		if peer.Is4() {
			ip = netip.IPv4Unspecified()
		}
	}
	return netip.AddrPortFrom(ip, cmp.Or(r.Port, bound.Port()))
}
