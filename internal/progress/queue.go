package progress

import (
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/container"
)

// A Tally counts the entries of one kind that the application has read. Their
// producer compares it with what it has accepted, to keep the queue bounded.
type Tally struct {
	read atomic.Uint64
	// OnRead, if set, is called after entries are read, under the queue's lock.
	OnRead func()
}

// Read returns how many entries have been read so far.
func (t *Tally) Read() uint64 { return t.read.Load() }

// A run is a stretch of consecutive entries with one tally.
type run struct {
	tally *Tally
	n     int
}

// A Queue is a completion queue with entries of type T.
type Queue[T any] struct {
	group   Group
	size    atomic.Int64 // entries.Len(), for a look without the lock
	waiters atomic.Int32 // goroutines in Wait, asleep or not

	mu      sync.Mutex
	entries container.Ring[T]
	runs    container.Ring[run]
	filled  wakeList
	ready   chan struct{} // holds a token while there are entries; nil until asked for
	bound   map[*Engine]bool
	closed  bool // the last endpoint has gone
}

// Reserve sizes the ring for n entries.
func (q *Queue[T]) Reserve(n int) { q.entries.Grow(n) }

// Bind makes readers of q drive e.
func (q *Queue[T]) Bind(e *Engine) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.bound == nil {
		q.bound = make(map[*Engine]bool)
	}
	q.bound[e] = true
	q.closed = false
	if q.group.include(e) {
		q.filled.wakeAll()
	}
}

// Unbind undoes Bind, after e's last entry.
func (q *Queue[T]) Unbind(e *Engine) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.group.remove(e)
	delete(q.bound, e)
	q.closed = len(q.bound) == 0
	if q.closed {
		q.filled.wakeAll()
	}
}

// Read moves entries into dst, polling first if there are none.
func (q *Queue[T]) Read(dst []T) int {
	if q.size.Load() == 0 {
		q.group.poll()
	}
	return q.take(dst)
}

func (q *Queue[T]) take(dst []T) int {
	if q.size.Load() == 0 {
		return 0
	}
	q.mu.Lock()
	n := q.entries.Take(dst)
	for left := n; left > 0; {
		r := q.runs.At(0)
		k := min(left, r.n)
		r.tally.read.Add(uint64(k))
		if r.tally.OnRead != nil {
			r.tally.OnRead()
		}
		left -= k
		r.n -= k
		if r.n == 0 {
			q.runs.Pop()
		}
	}
	q.resized()
	q.mu.Unlock()
	return n
}

// resized publishes the number of entries.
func (q *Queue[T]) resized() {
	q.size.Store(int64(q.entries.Len()))
	switch {
	case q.ready == nil:
	case q.entries.Len() > 0:
		container.Signal(q.ready)
	default:
		select {
		case <-q.ready:
		default:
		}
	}
}

// Wait is Read that blocks for at least one entry.
func (q *Queue[T]) Wait(ctx context.Context, dst []T) (int, error) {
	q.waiters.Add(1)
	defer q.leave()
	for {
		if n := q.take(dst); n > 0 || len(dst) == 0 {
			return n, nil
		}
		if spinUntil(ctx, q.group.engines(), func() bool { return q.size.Load() > 0 }) {
			continue
		}
		if err := q.sleep(ctx); err != nil {
			return 0, err
		}
	}
}

// leave ends a Wait, and passes the entries that it left on to the next.
func (q *Queue[T]) leave() {
	if q.waiters.Add(-1) > 0 && q.size.Load() > 0 {
		q.mu.Lock()
		q.ensureWaiterAwake()
		q.mu.Unlock()
	}
}

// ensureWaiterAwake wakes one waiter, unless one is awake already. No more are
// needed, since each wakes the next if it leaves entries behind.
func (q *Queue[T]) ensureWaiterAwake() {
	if int(q.waiters.Load()) == q.filled.asleep {
		q.filled.wakeOne()
	}
}

func (q *Queue[T]) sleep(ctx context.Context) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.entries.Len() > 0:
		return nil
	case q.closed:
		return net.ErrClosed
	}
	return q.filled.sleep(ctx, q.group.engines(), &q.mu)
}

// Ready returns a channel that holds a token while there are entries.
func (q *Queue[T]) Ready() <-chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ready == nil {
		q.ready = make(chan struct{}, 1)
	}
	q.resized()
	if q.entries.Len() == 0 {
		for _, e := range q.group.engines() {
			if !e.opts.Manual {
				e.attend()
			}
		}
	}
	return q.ready
}

// A Batch gathers an endpoint's entries for one queue, so that a burst takes
// the queue's lock once. The endpoint's lock guards it.
type Batch[T any] struct {
	Queue   *Queue[T]
	Source  *Engine // the endpoint's, which the queue's readers will then poll
	entries container.Ring[T]
	runs    []run
}

// Add returns a zero entry to fill in. Reading it will raise t.
func (b *Batch[T]) Add(t *Tally) *T { return &b.AddSome(t, 1)[0] }

// AddSome is Add for between one and n entries.
func (b *Batch[T]) AddSome(t *Tally, n int) []T {
	entries := b.entries.PushSome(n)
	if last := len(b.runs) - 1; last >= 0 && b.runs[last].tally == t {
		b.runs[last].n += len(entries)
	} else {
		b.runs = append(b.runs, run{t, len(entries)})
	}
	return entries
}

// Publish moves the batch to its queue.
func (b *Batch[T]) Publish() {
	if b.entries.Len() == 0 {
		return
	}
	q := b.Queue
	q.mu.Lock()
	q.entries.Drain(&b.entries)
	q.runs.Append(b.runs)
	q.resized()
	q.ensureWaiterAwake()
	q.mu.Unlock()
	if b.Source != nil {
		q.group.include(b.Source)
	}
	b.runs = b.runs[:0]
}
