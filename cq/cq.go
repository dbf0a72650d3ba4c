// Package cq has completion queues and counters: the two ways in which an
// endpoint reports that an operation has ended.
//
// Reading or waiting drives the endpoints that feed the queue or counter, so
// the goroutine that wants a result is the one that fetches it.
package cq

import (
	"context"
	"net/netip"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/progress"
)

// An Entry reports the end of one operation. From then on the operation's
// buffer is the caller's again, unless Flags has More.
type Entry struct {
	ID      uint64 // as posted
	Context any    // as posted
	Err     error  // failures arrive in line, like any other completion
	Flags   Flags
	Buf     []byte         // the bytes received; nil if they were scattered over Bufs
	Len     int            // the message's full length, even when truncated
	Peer    av.Addr        // the other side; av.Any for a datagram from an unknown address
	Session av.Addr        // with TLS, the session that brought the message; only rxd's PeerTLS takes it
	From    netip.AddrPort // the sender, on receives
	Tag     uint64         // the message's tag, if Flags has Tagged
	Data    uint64         // the sender's Data, if Flags has HasData; or the old value of an atomic without buffers
}

// A Queue collects entries. It is safe for concurrent use, and may be shared
// by endpoints and by both directions.
//
// It is a ring that grows rather than overwrite. It stays bounded because an
// operation counts against its endpoint's depth until its entry is read.
type Queue progress.Queue[Entry]

// New returns a queue that has room for size entries before it first grows.
func New(size int) *Queue {
	q := new(Queue)
	q.impl().Reserve(min(max(size, 0), 1<<20))
	return q
}

func (q *Queue) impl() *progress.Queue[Entry] { return (*progress.Queue[Entry])(q) }

// Read moves entries into dst and returns how many. It never blocks. If the
// queue is empty it polls the queue's endpoints first.
func (q *Queue) Read(dst []Entry) int { return q.impl().Read(dst) }

// Wait is Read that blocks until it has at least one entry, unless dst is
// empty. It fails with ctx's error, or with net.ErrClosed once the queue is
// empty and all its endpoints have closed.
func (q *Queue) Wait(ctx context.Context, dst []Entry) (int, error) {
	return q.impl().Wait(ctx, dst)
}

// Ready returns a channel for select, which can be received from while the
// queue has entries. Follow each receive with Read, which may find nothing if
// another goroutine was quicker. Call Ready anew for each select: the call
// tells the endpoints to poll in the background at once, unless they have
// manual progress. Unlike Wait, it does not report that they have closed.
func (q *Queue) Ready() <-chan struct{} { return q.impl().Ready() }

// A Counter counts the operations that succeeded and those that failed. The
// zero value is ready. It is safe for concurrent use, may be shared by
// endpoints, and must not be copied.
type Counter progress.Counter

func (c *Counter) impl() *progress.Counter { return (*progress.Counter)(c) }

// Value polls the counter's endpoints and returns the number of successes.
func (c *Counter) Value() uint64 {
	c.impl().Poll()
	return c.impl().Value()
}

// Errors returns the number of failures.
func (c *Counter) Errors() uint64 { return c.impl().Report() }

// Add counts n successes of the caller's own, which may start triggered operations.
func (c *Counter) Add(n uint64) { c.impl().Add(n) }

// Wait blocks until there have been threshold successes. Short of that, it
// returns an operation's error if one fails meanwhile, or has failed since
// Wait last returned an error.
func (c *Counter) Wait(ctx context.Context, threshold uint64) error {
	return c.impl().Wait(ctx, threshold)
}
