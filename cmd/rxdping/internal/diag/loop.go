package diag

import (
	"context"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// depth is out of reach: windows, and the server's budget, bound the operations.
const depth = 1 << 24

// A loop drives an endpoint from one goroutine. It takes entries in batches and
// posts in batches, which is how rxd is fastest.
type loop struct {
	ep      *rxd.Endpoint
	link    string
	lastID  uint64
	entries [256]cq.Entry
	touched []*party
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
		return err // Wait would not look while entries keep coming
	}
	n, err := l.ep.RxCQ().Wait(ctx, l.entries[:])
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
		if p.touched = false; p.closed {
			continue
		}
		if p.flush(now); p.onTurn != nil {
			p.onTurn()
		}
	}
	clear(l.touched)
	l.touched = l.touched[:0]
	return err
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
