package capture

import (
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"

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
	wake   chan struct{}
	done   chan struct{}

	mu     sync.Mutex
	queue  *batch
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

func (t *train) datagrams() uint64 {
	if t.segment == 0 || t.len == 0 {
		return 1
	}
	return uint64((t.len + t.segment - 1) / t.segment)
}

// A source is a link, as an interface in the file. Two links may have the same
// name, so sources are compared by pointer.
type source struct{ name string }

// NewTap returns a tap that wraps driver, or kernel sockets if that is nil.
// It writes to w until [Tap.Close].
func NewTap(driver udpx.Driver, w io.Writer) *Tap {
	if driver == nil {
		driver = udpx.Sockets{}
	}
	t := &Tap{driver: driver, wake: make(chan struct{}, 1), done: make(chan struct{}), queue: new(batch)}
	go t.run(w)
	return t
}

// Open opens a link of the wrapped driver. The link's statistics gain the
// counter "tap_dropped", which is TapStats.Dropped.
func (t *Tap) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	inner, err := t.driver.Open(cfg)
	if err != nil {
		return nil, err
	}
	return wrapLink(t, inner), nil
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
	t.signal()
	<-t.done
	if t.err != nil {
		return fmt.Errorf("write capture: %w", t.err)
	}
	return nil
}

func (t *Tap) signal() {
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

// record queues a copy of a train.
func (t *Tap) record(tr train, data []byte) {
	tr.len = len(data)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch q := t.queue; {
	case t.closed:
	case t.err != nil || len(q.data)+len(data) > maxBatchBytes || len(q.trains) == maxBatchTrains:
		t.stats.Dropped += tr.datagrams()
	default:
		q.trains, q.data = append(q.trains, tr), append(q.data, data...)
		q.datagrams += tr.datagrams()
		if len(q.trains) == 1 {
			t.signal()
		}
	}
}

// run writes batches until the tap is closed.
func (t *Tap) run(w io.Writer) {
	defer close(t.done)
	file, b := newFileWriter(w), new(batch)
	for range t.wake {
		t.mu.Lock()
		b, t.queue = t.queue, b
		closed, dropped, err := t.closed, t.stats.Dropped, t.err
		t.mu.Unlock()

		if err == nil {
			err = file.write(b, dropped)
		}
		t.settle(b, err)
		if closed {
			return
		}
		if len(b.data) < maxBatchBytes/16 {
			time.Sleep(writePause)
		}
		*b = batch{trains: b.trains[:0], data: b.data[:0]}
	}
}

// settle adds a batch to the statistics. If writing it failed at any point, all of it counts as dropped.
func (t *Tap) settle(b *batch, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = err
	if err != nil {
		t.stats.Dropped += b.datagrams
	} else {
		t.stats.Written += b.datagrams
	}
}
