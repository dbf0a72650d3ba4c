package diag

import (
	"cmp"
	"context"
	"errors"
	"time"
)

// Forever is an interval that never passes.
const Forever = 100 * 365 * 24 * time.Hour

const (
	// lingerTime is what probes in flight get when a run is cut short.
	lingerTime = 100 * time.Millisecond
	// minGap is left between probes, for replies to be read in.
	minGap = 20 * time.Microsecond
	// A flood of datagrams gives one up after this long, or after
	// lossRoundTrips of the slowest so far, rather than stall for the timeout.
	lossTime       = 100 * time.Millisecond
	lossRoundTrips = 4
)

// PingOptions describe a series of round trips. Zero limits do not apply.
type PingOptions struct {
	Test
	Interval time.Duration // between probes
	Flood    bool          // also send as soon as the last probe is settled

	Count    uint64        // probes to send; with a Deadline, replies to wait for
	Duration time.Duration // for which to send
	Deadline time.Duration // after which to stop, whatever is in flight

	// Warmup is the time for which round trips go uncounted at first, while
	// buffers are touched and the path's MTU is found.
	Warmup time.Duration
	// Persist carries on when the server goes away, and starts over when it is
	// back. With a Deadline, it also waits for one that has yet to come.
	Persist bool

	OnSend  func()      // may be nil
	OnReply func(Reply) // once for each probe; may be nil
}

// A Reply is what became of a probe.
type Reply struct {
	Seq     uint64 // from 1
	RTT     time.Duration
	Corrupt bool
	Err     error // why it has no answer
}

// Pings is the result of a series of round trips.
type Pings struct {
	Sent, Received, Corrupt uint64
	RTT                     *Times
	Counters                Counters // of both ends
}

// A pinger runs one series.
type pinger struct {
	PingOptions
	Pings
	client *Client
	prober exchange // nil while the server is away
	away   error    // why it is away

	pending  []probe // in the order sent; the first is not settled
	first    uint64  // the prober's number for pending[0]
	start    time.Time
	sendAt   time.Time
	cutoff   time.Time     // once set, nothing is sent and nothing waits beyond it
	opening  time.Duration // how long the test took to begin, which is at least a round trip
	wakeAt   time.Time
	wake     context.Context
	stopWake context.CancelFunc
}

type probe struct {
	seq     uint64
	sentAt  time.Time
	settled bool
}

// Ping measures round trips.
func (c *Client) Ping(ctx context.Context, o PingOptions) (Pings, error) {
	o.Mode = RoundTrip
	p := &pinger{PingOptions: o, Pings: Pings{RTT: newTimes()}, client: c, start: time.Now()}
	if err := o.check(); err != nil {
		return p.Pings, err
	}
	before := c.Report().Total()
	if o.Deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, o.Deadline)
		defer cancel()
	}
	err := p.measure(ctx)
	if p.prober != nil {
		if err == nil && p.Received > 0 {
			grace, cancel := withGrace(ctx)
			defer cancel()
			err = p.prober.end(grace)
			if grace.Err() != nil {
				err = nil
			}
		}
		p.prober.close()
	}
	p.Counters = c.Report().Total().Since(before)
	return p.Pings, cmp.Or(err, p.verdict())
}

func (p *pinger) verdict() error {
	switch {
	case p.away != nil:
		return p.away
	case p.Received == 0:
		return p.client.unanswered()
	case p.Deadline > 0 && p.Received < p.Count:
		return peerErrorf("%d of %d replies had come at the deadline", p.Received, p.Count)
	}
	return verified(p.Corrupt)
}

func (p *pinger) measure(ctx context.Context) error {
	if err := p.connect(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		if !p.survives(err) || p.Deadline == 0 {
			return err
		}
		p.away = err
	}
	if o := p.PingOptions; o.Warmup > 0 {
		p.PingOptions = PingOptions{Interval: o.Interval, Flood: true, Duration: o.Warmup}
		err := p.series(ctx)
		p.PingOptions, p.Pings = o, Pings{RTT: newTimes(), Corrupt: p.Corrupt}
		if err != nil {
			return err
		}
	}
	return p.series(ctx)
}

func (p *pinger) connect(ctx context.Context) error {
	start := time.Now()
	prober, err := p.client.transports[0].begin(ctx, p.Test, 0)
	if err == nil {
		p.prober, p.away, p.opening = prober, nil, time.Since(start)
		prober.onReply(p.answered)
	}
	return err
}

func (p *pinger) survives(err error) bool { return p.Persist && errors.As(err, new(PeerError)) }

func (p *pinger) series(ctx context.Context) error {
	p.start = time.Now()
	p.sendAt, p.cutoff = p.start, time.Time{}
	defer p.setWake(ctx, time.Time{})
	for {
		now := time.Now()
		if p.cutoff.IsZero() && ctx.Err() != nil {
			ctx, p.cutoff = context.WithoutCancel(ctx), now.Add(lingerTime)
		}
		p.expire(now)
		var err error
		switch more := p.hasMore(now); {
		case !more && len(p.pending) == 0:
			return nil
		case more && p.due(now):
			err = p.send(ctx, now)
		default:
			err = p.wait(ctx, more)
		}
		if err != nil {
			for len(p.pending) > 0 {
				p.settle(0, Reply{Err: err})
			}
			if !p.survives(err) {
				return err
			}
			p.away = err
			if p.prober != nil {
				p.prober.close()
				p.prober = nil
			}
		}
	}
}

func (p *pinger) hasMore(now time.Time) bool {
	counted := p.Sent
	if p.Deadline > 0 {
		counted = p.Received
	}
	inTime := p.Duration == 0 || p.Sent == 0 || now.Sub(p.start) < p.Duration
	return p.cutoff.IsZero() && inTime && (p.Count == 0 || counted < p.Count)
}

func (p *pinger) due(now time.Time) bool {
	if p.prober == nil {
		return !now.Before(p.sendAt)
	}
	settled := len(p.pending) == 0 || p.pending[len(p.pending)-1].settled
	return p.prober.ready() && (p.Flood && settled || !now.Before(p.sendAt))
}

// send sends a probe, or counts one as lost if the server is still away.
func (p *pinger) send(ctx context.Context, now time.Time) (err error) {
	p.sendAt = p.sendAt.Add(p.Interval)
	if p.Flood || p.sendAt.Before(now) {
		p.sendAt = now.Add(p.Interval)
	}
	if p.prober == nil {
		err = p.connect(ctx)
		if err != nil && ctx.Err() != nil {
			return nil
		}
	}
	p.Sent++
	if p.OnSend != nil {
		p.OnSend()
	}
	now = time.Now()
	var seq uint64
	if err == nil {
		seq, err = p.prober.send(now)
	}
	if len(p.pending) == 0 {
		p.first = seq
	}
	p.pending = append(p.pending, probe{seq: p.Sent, sentAt: now})
	if p.Interval < time.Millisecond { // sending may have taken longer than the interval
		p.sendAt = time.Now().Add(max(p.Interval, minGap))
	}
	return err
}

// wait returns after a reply, or when something may be due.
func (p *pinger) wait(ctx context.Context, more bool) error {
	at := time.Now().Add(p.client.cfg.Timeout)
	earlier := func(t time.Time) {
		if t.Before(at) {
			at = t
		}
	}
	if more && (p.prober == nil || p.prober.ready()) {
		earlier(p.sendAt)
	}
	if len(p.pending) > 0 {
		earlier(p.expiry())
	}
	// A timer for each round trip would show in its time. Waking early is harmless.
	if p.wake == nil || p.wake.Err() != nil || at.Before(p.wakeAt) {
		p.setWake(ctx, at)
	}
	if p.prober == nil {
		<-p.wake.Done()
		return nil
	}
	if err := p.prober.turn(p.wake); err != nil && !errors.Is(err, p.wake.Err()) {
		return err
	}
	return nil
}

// setWake replaces the timer; the zero time only stops it.
func (p *pinger) setWake(ctx context.Context, at time.Time) {
	if p.wake != nil {
		p.stopWake()
	}
	p.wake, p.wakeAt = nil, at
	if !at.IsZero() {
		p.wake, p.stopWake = context.WithDeadline(ctx, at)
	}
}

// expiry returns when the oldest probe is given up.
func (p *pinger) expiry() time.Time {
	patience := p.client.cfg.Timeout
	if p.client.cfg.Datagram && p.Flood {
		patience = min(patience, max(lossTime, lossRoundTrips*max(p.RTT.Max, p.opening)))
	}
	at := p.pending[0].sentAt.Add(patience)
	if !p.cutoff.IsZero() && p.cutoff.Before(at) {
		return p.cutoff
	}
	return at
}

var errNoReply = errors.New("no reply in time")

func (p *pinger) expire(now time.Time) {
	for len(p.pending) > 0 && !now.Before(p.expiry()) {
		p.settle(0, Reply{Err: errNoReply})
	}
}

func (p *pinger) answered(seq uint64, intact bool) {
	i := seq - p.first
	if i >= uint64(len(p.pending)) || p.pending[i].settled {
		return // given up already, or a duplicate
	}
	rtt := time.Since(p.pending[i].sentAt)
	p.RTT.add(rtt)
	p.Received++
	if !intact {
		p.Corrupt++
	}
	p.settle(int(i), Reply{RTT: rtt, Corrupt: !intact})
}

func (p *pinger) settle(i int, r Reply) {
	p.pending[i].settled, r.Seq = true, p.pending[i].seq
	n := 0
	for n < len(p.pending) && p.pending[n].settled {
		n++
	}
	p.first += uint64(n)
	if n == len(p.pending) {
		p.pending = p.pending[:0] // so that the next probe reuses the room
	} else {
		p.pending = p.pending[n:]
	}
	if p.OnReply != nil {
		p.OnReply(r)
	}
}
