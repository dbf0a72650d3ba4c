package diag

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	hdrhistogram "github.com/HdrHistogram/hdrhistogram-go"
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
	Seq     uint64 `json:"seq"` // from 1
	RTT     Micros `json:"rtt_us"`
	Corrupt uint64 `json:"corrupt"` // 0 or 1
	Err     error  `json:"-"`       // why it has no answer
}

// Pings is the result of a series of round trips.
type Pings struct {
	Counts
	*Times  // nil if no reply came
	Trouble // of both ends
}

// A pinger runs one series.
type pinger struct {
	PingOptions
	Pings
	*flow
	cfg  ClientConfig
	test Test
	away error // why the server is away; nil while the test runs

	pending  []probe // in the order sent
	start    time.Time
	sendAt   time.Time
	cutoff   time.Time     // once set, nothing is sent and nothing waits beyond it
	slowest  time.Duration // of the round trips, and of the test's beginning, which is at least one
	wakeAt   time.Time
	wake     context.Context
	stopWake context.CancelFunc
}

type probe struct {
	seq, id uint64 // in the series, and in the transport's test
	sentAt  time.Time
}

// Ping measures round trips.
func (c *Client) Ping(ctx context.Context, t Test, o PingOptions) (Pings, error) {
	t.Mode = RoundTrip
	p := &pinger{flow: c.flows[0], cfg: c.cfg, test: t, Pings: Pings{Times: newTimes()}}
	before := c.Report().Client
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(o.Deadline, Forever))
	defer cancel()
	err := p.measure(ctx, o)
	var server *Counters
	if err == nil && p.away == nil && p.Received > 0 {
		server, err = c.end(ctx, c.flows[:1])
	}
	p.Times, p.Trouble = p.summarized(), c.Report().Client.plus(-1, &before).plus(1, server).Trouble
	switch {
	case err != nil || p.away != nil:
		return p.Pings, cmp.Or(err, p.away)
	case p.Received == 0:
		return p.Pings, c.unanswered(ctx)
	case o.Deadline > 0 && p.Received < o.Count:
		return p.Pings, PeerErrorf("%d of %d replies had come at the deadline", p.Received, o.Count)
	}
	return p.Pings, verified(p.Corrupt)
}

func (p *pinger) measure(ctx context.Context, o PingOptions) error {
	p.connect(ctx)
	if ctx.Err() != nil || p.away != nil && (!o.survives(p.away) || o.Deadline == 0) {
		return nil
	}
	if o.Warmup > 0 {
		err := p.series(ctx, PingOptions{Interval: o.Interval, Flood: true, Duration: o.Warmup})
		p.Pings = Pings{Times: newTimes(), Counts: Counts{Corrupt: p.Corrupt}}
		if err != nil {
			return err
		}
	}
	return p.series(ctx, o)
}

// connect begins the test, or notes why the server is away. Being interrupted changes nothing.
func (p *pinger) connect(ctx context.Context) {
	start := time.Now()
	err := p.begin(ctx, p.test, p.answered)
	if err == nil || ctx.Err() == nil {
		p.away, p.slowest = err, time.Since(start)
	}
}

func (o PingOptions) survives(err error) bool { return o.Persist && errors.As(err, new(PeerError)) }

func (p *pinger) series(ctx context.Context, o PingOptions) error {
	p.PingOptions, p.start = o, time.Now()
	p.sendAt, p.cutoff = p.start, time.Time{}
	p.wake, p.stopWake = context.WithTimeout(ctx, 0)
	defer func() { p.stopWake() }()
	for {
		now := time.Now()
		if p.cutoff.IsZero() && ctx.Err() != nil {
			ctx, p.cutoff = context.WithoutCancel(ctx), now.Add(lingerTime)
		}
		for len(p.pending) > 0 && !now.Before(p.expiry()) {
			p.giveUp(errNoReply)
		}
		var err error
		switch more := p.hasMore(now); {
		case !more && len(p.pending) == 0:
			return nil
		case more && p.due(now):
			err = p.probe(ctx, now)
		default:
			err = p.wait(ctx, more)
		}
		if err != nil {
			for len(p.pending) > 0 {
				p.giveUp(err)
			}
			if !p.survives(err) {
				return err
			}
			p.away = err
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
	if p.away != nil {
		return !now.Before(p.sendAt)
	}
	lastSettled := len(p.pending) == 0 || p.pending[len(p.pending)-1].seq != p.Sent
	return p.ready() && (p.Flood && lastSettled || !now.Before(p.sendAt))
}

// probe sends one, or counts it as lost if the server is still away.
func (p *pinger) probe(ctx context.Context, now time.Time) error {
	p.sendAt = p.sendAt.Add(p.Interval)
	if p.Flood || p.sendAt.Before(now) {
		p.sendAt = now.Add(p.Interval)
	}
	if p.away != nil {
		p.connect(ctx)
		if ctx.Err() != nil {
			return nil
		}
	}
	p.Sent++
	if p.OnSend != nil {
		p.OnSend()
	}
	next, err := probe{seq: p.Sent, sentAt: time.Now()}, p.away
	if err == nil {
		next.id, err = p.send(next.sentAt)
	}
	p.pending = append(p.pending, next)
	if p.Interval < time.Millisecond { // sending may have taken longer than the interval
		p.sendAt = time.Now().Add(max(p.Interval, minGap))
	}
	return err
}

// wait returns after a reply, or when something may be due.
func (p *pinger) wait(ctx context.Context, more bool) error {
	at := time.Now().Add(p.cfg.Timeout)
	if more && (p.away != nil || p.ready()) {
		at = earlier(at, p.sendAt)
	}
	if len(p.pending) > 0 {
		at = earlier(at, p.expiry())
	}
	// A timer for each round trip would show in its time. Waking early is harmless.
	if p.wake.Err() != nil || at.Before(p.wakeAt) {
		p.stopWake()
		p.wake, p.stopWake = context.WithDeadline(ctx, at)
		p.wakeAt = at
	}
	if p.away != nil {
		<-p.wake.Done()
	} else if err := p.turn(p.wake); !errors.Is(err, p.wake.Err()) {
		return err
	}
	return nil
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }

// expiry returns when the oldest probe is given up.
func (p *pinger) expiry() time.Time {
	patience := p.cfg.Timeout
	if p.cfg.Datagram && p.Flood {
		patience = min(patience, max(lossTime, lossRoundTrips*p.slowest))
	}
	at := p.pending[0].sentAt.Add(patience)
	return earlier(at, cmp.Or(p.cutoff, at))
}

var errNoReply = errors.New("no reply in time")

// giveUp settles the oldest probe as lost.
func (p *pinger) giveUp(why error) {
	p.tell(Reply{Seq: p.pending[0].seq, Err: why})
	p.pending = p.pending[1:]
}

func (p *pinger) tell(r Reply) {
	if p.OnReply != nil {
		p.OnReply(r)
	}
}

func (p *pinger) answered(id uint64, intact bool) {
	i, ok := slices.BinarySearchFunc(p.pending, id, func(p probe, id uint64) int { return cmp.Compare(p.id, id) })
	if !ok {
		return // given up already, or a duplicate
	}
	rtt := time.Since(p.pending[i].sentAt)
	reply := Reply{Seq: p.pending[i].seq, RTT: InMicros(rtt)}
	if !intact {
		reply.Corrupt = 1
	}
	p.pending = slices.Delete(p.pending, i, i+1)
	p.add(rtt)
	p.Add(Counts{Received: 1, Corrupt: reply.Corrupt})
	p.slowest = max(p.slowest, rtt)
	p.tell(reply)
}

// Times is a distribution of round trips. Percentiles have three figures; the
// rest is exact.
type Times struct {
	Min  Micros `json:"rtt_min_us"`
	Mean Micros `json:"rtt_mean_us"`
	P50  Micros `json:"rtt_p50_us"`
	P99  Micros `json:"rtt_p99_us"`
	P999 Micros `json:"rtt_p999_us"`
	Max  Micros `json:"rtt_max_us"`

	sum  time.Duration
	hist *hdrhistogram.Histogram
}

const longestTime = time.Hour

func newTimes() *Times { return &Times{hist: hdrhistogram.New(1, int64(longestTime), 3)} }

func (t *Times) add(d time.Duration) {
	us := InMicros(d)
	t.Min, t.Max, t.sum = min(cmp.Or(t.Min, us), us), max(t.Max, us), t.sum+d
	_ = t.hist.RecordValue(int64(min(d, longestTime))) // it is in range
}

// summarized fills in the mean and the percentiles. It returns nil for no times.
func (t *Times) summarized() *Times {
	if t.hist.TotalCount() == 0 {
		return nil
	}
	percentile := func(p float64) Micros {
		return min(max(InMicros(time.Duration(t.hist.ValueAtPercentile(p))), t.Min), t.Max)
	}
	t.Mean = InMicros(t.sum / time.Duration(t.hist.TotalCount()))
	t.P50, t.P99, t.P999 = percentile(50), percentile(99), percentile(99.9)
	return t
}

// A Bucket counts the times up to a bound, and above that of the one before.
type Bucket struct {
	UpTo  Micros `json:"up_to_us"`
	Count int64  `json:"count"`
}

// Buckets divides the range of the times into at most n equal ratios.
func (t *Times) Buckets(n int64) []Bucket {
	buckets := make([]Bucket, min(n, t.hist.TotalCount()))
	low := float64(max(t.Min, InMicros(1)))
	for i := range buckets {
		upTo := low * math.Pow(float64(t.Max)/low, float64(i+1)/float64(len(buckets)))
		buckets[i].UpTo = Micros(math.Round(upTo*1e3) / 1e3)
	}
	i := 0
	for _, bar := range t.hist.Distribution() {
		for i < len(buckets)-1 && InMicros(time.Duration(bar.From)) > buckets[i].UpTo {
			i++
		}
		buckets[i].Count += bar.Count
	}
	return buckets
}
