package diag

import (
	"context"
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
	link    string
	lastID  uint64
	entries [256]cq.Entry
	touched []*party // those that have something to post at the end of this turn
	paced   []*party // those that issue operations by the clock
}

// A handler is the Context of an operation that has no slot.
type handler func(*cq.Entry)

func openLoop(cfg rxd.Config) (*loop, error) {
	cfg.TxDepth, cfg.RxDepth = depth, depth
	ep, err := rxd.Open(cfg)
	if err != nil {
		return nil, err
	}
	return &loop{ep: ep, link: ep.Info().Link.Name}, nil
}

// turn waits for a batch of entries and acts on them.
func (l *loop) turn(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err // Wait does not check the context while entries keep coming
	}
	n, err := l.wait(ctx)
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
	for _, p := range l.paced {
		l.touch(p)
	}
	for _, p := range l.touched {
		p.touched = false
		if p.closed {
			continue
		}
		p.flush(now)
		if p.onTurn != nil {
			p.onTurn()
		}
	}
	clear(l.touched)
	l.touched = l.touched[:0]
	return err
}

// wait waits for entries, or until a paced party may issue its next operation.
func (l *loop) wait(ctx context.Context) (int, error) {
	pause := Forever
	for _, p := range l.paced {
		pause = min(pause, p.untilDue())
	}
	if pause == Forever {
		return l.ep.RxCQ().Wait(ctx, l.entries[:])
	}
	due, cancel := context.WithTimeout(ctx, max(pause, minPause))
	defer cancel()
	n, err := l.ep.RxCQ().Wait(due, l.entries[:])
	if err != nil && due.Err() != nil {
		err = ctx.Err()
	}
	return n, err
}

// pulseOf reads the session with a peer. Of several paths, the slowest gives the
// round trip. It is safe on any goroutine.
func (l *loop) pulseOf(peer av.Addr) pulse {
	stats, _ := l.ep.PeerStats(peer)
	p := pulse{heard: stats.PacketsReceived, unanswered: stats.Unanswered}
	for _, path := range stats.Paths {
		if path.Up && path.RTT > p.rtt {
			p.rtt, p.leastRTT = path.RTT, path.MinRTT
		}
	}
	return p
}

func (l *loop) touch(p *party) {
	if !p.touched {
		p.touched, l.touched = true, append(l.touched, p)
	}
}

// runFor turns the loop until done reports true or the time has passed, neither
// of which is an error. One deadline serves many turns, since each costs a timer.
func runFor(ctx context.Context, d time.Duration, turn func(context.Context) error, done func() bool) error {
	span, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	for !done() {
		if err := turn(span); err != nil {
			if span.Err() != nil {
				return ctx.Err()
			}
			return err
		}
	}
	return nil
}

// goodbyeTime bounds the wait for a peer to acknowledge a goodbye.
const goodbyeTime = 250 * time.Millisecond

func (l *loop) close() {
	ctx, cancel := context.WithTimeout(context.Background(), goodbyeTime)
	defer cancel()
	_ = l.ep.Shutdown(ctx) // it closes either way, and a peer that missed it times out
}
