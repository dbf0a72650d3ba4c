package diag

import (
	"context"
	"slices"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// minPause is the shortest sleep of a stream that has a BitRate. Operations that
// fall due within it go out together.
const minPause = 500 * time.Microsecond

// depth is so large that no test reaches it. The tests' windows and the server's
// memory budget bound the operations instead.
const depth = 1 << 24

// A loop drives an endpoint from one goroutine. It takes entries in batches and
// posts in batches, which is how rxd is fastest.
type loop struct {
	ep      *rxd.Endpoint
	lastID  uint64
	entries [256]cq.Entry
	// touched has the parties that may have something to post at the end of this
	// turn. One that issues operations by the clock always may.
	touched []*party
}

// A handler is the Context of an operation that has no slot.
type handler func(*cq.Entry)

func openLoop(cfg rxd.Config) (*loop, error) {
	cfg.TxDepth, cfg.RxDepth = depth, depth
	ep, err := rxd.Open(cfg)
	return &loop{ep: ep}, err
}

// turn waits for a batch of entries and acts on them.
func (l *loop) turn(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err // Wait does not check the context while entries keep coming
	}
	var n int
	err := waitAtMost(ctx, l.untilDue(), func(ctx context.Context) (err error) {
		n, err = l.ep.RxCQ().Wait(ctx, l.entries[:])
		return err
	})
	now := time.Now()
	for i := range n {
		e := &l.entries[i]
		switch c := e.Context.(type) {
		case *slot:
			if p := c.party; !p.closed {
				p.complete(c, e, now)
				l.touch(p)
			}
		case handler:
			c(e)
		}
		e.Context, e.Buf = nil, nil // or they would keep a finished test's memory
	}
	for _, p := range l.touched {
		if !p.closed {
			p.flush(now)
			p.onTurn()
		}
		p.touched = p.paced()
	}
	l.touched = slices.DeleteFunc(l.touched, func(p *party) bool { return !p.touched })
	return err
}

// untilDue returns how long it is until a paced party may issue its next operation.
func (l *loop) untilDue() time.Duration {
	pause := Forever
	for _, p := range l.touched {
		pause = min(pause, p.untilDue())
	}
	return max(pause, minPause)
}

// pulseOf reads the session with a peer. Of several paths, the slowest gives the
// round trip.
func (l *loop) pulseOf(peer av.Addr) pulse {
	stats, _ := l.ep.PeerStats(peer)
	p := pulse{heard: stats.PacketsReceived, moved: stats.BytesSent + stats.BytesReceived, unanswered: stats.Unanswered}
	for _, path := range stats.Paths {
		if path.Up && path.RTT > p.rtt {
			p.rtt, p.leastRTT = path.RTT, path.MinRTT
		}
	}
	return p
}

// Report returns the endpoint's own totals, as the Client of the result.
func (l *loop) Report() Report {
	stats := l.ep.Stats()
	return Report{Client: l.countersOf(stats), Link: l.ep.Info().Link, Extra: stats.Link.Extra}
}

func (l *loop) touch(p *party) {
	if !p.touched {
		p.touched, l.touched = true, append(l.touched, p)
	}
}

// waitAtMost ends a wait once the time has passed, which is no error.
func waitAtMost(ctx context.Context, d time.Duration, wait func(context.Context) error) error {
	if d == Forever {
		return wait(ctx)
	}
	span, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	err := wait(span)
	if err != nil && span.Err() != nil {
		return ctx.Err()
	}
	return err
}

// runFor turns the loop until done reports true or the time has passed. One
// deadline serves many turns, since each costs a timer.
func runFor(ctx context.Context, d time.Duration, turn func(context.Context) error, done func() bool) error {
	return waitAtMost(ctx, d, func(ctx context.Context) (err error) {
		for err == nil && !done() {
			err = turn(ctx)
		}
		return err
	})
}

// goodbyeTime bounds the wait for a peer to acknowledge a goodbye.
const goodbyeTime = 250 * time.Millisecond

func (l *loop) close() {
	ctx, cancel := context.WithTimeout(context.Background(), goodbyeTime)
	defer cancel()
	_ = l.ep.Shutdown(ctx) // it closes either way, and a peer that missed it times out
}
