package diag

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A progress has a stream's totals so far.
type progress struct {
	out, in   Operations
	corrupt   uint64
	outage    time.Duration
	rtt       rttSamples
	datagrams datagramTotals
}

func (p progress) plus(q progress) progress {
	return progress{
		p.out.plus(q.out), p.in.plus(q.in), p.corrupt + q.corrupt,
		p.outage + q.outage, p.rtt.plus(q.rtt), p.datagrams.plus(q.datagrams),
	}
}

func (p progress) since(earlier progress) progress {
	return progress{
		p.out.since(earlier.out), p.in.since(earlier.in), p.corrupt - earlier.corrupt,
		max(0, p.outage-earlier.outage), p.rtt.since(earlier.rtt), p.datagrams.since(earlier.datagrams),
	}
}

// Operations are those that one end issued in a span of time.
type Operations struct {
	Sent, Received uint64
	Elapsed        time.Duration // until the last of them arrived
	last           time.Time     // when Received last grew
}

func (o Operations) plus(p Operations) Operations {
	if p.last.After(o.last) {
		o.last = p.last
	}
	return Operations{Sent: o.Sent + p.Sent, Received: o.Received + p.Received, last: o.last}
}

func (o Operations) since(earlier Operations) Operations {
	return Operations{Sent: o.Sent - earlier.Sent, Received: o.Received - earlier.Received, last: o.last}
}

// PerSecond returns the rate at which the operations arrived.
func (o Operations) PerSecond() float64 {
	if o.Elapsed <= 0 {
		return 0
	}
	return float64(o.Received) / o.Elapsed.Seconds()
}

// A Span is an interval of a stream, or all of it.
type Span struct {
	From, To time.Duration // since the stream began
	Out, In  Operations    // issued by the client, and by the server
	Corrupt  uint64
	// Counters are the client's in an interval, and both ends' for a whole stream.
	Counters Counters
	// Senders are the counters of the ends that sent the data, as far as they
	// are known. The server tells its own only when the test ends in order.
	Senders Counters
	// SendersSent is their packets, or zero unless every sender has told its count.
	SendersSent uint64

	Outage              time.Duration // for which no answer came from the server
	LoadedRTT, LeastRTT time.Duration // the mean and the shortest; zero if unknown

	Limit      rxd.Limit // what set the rate; empty if that is unknown
	LimitShare float64   // for what part of the time; zero if it is not timed
}

// PerSecond returns the rate at which the operations of both ends arrived.
func (s Span) PerSecond() float64 {
	return Operations{Received: s.Out.Received + s.In.Received, Elapsed: s.To - s.From}.PerSecond()
}

// StreamOptions describe a stream. Each of the client's flows runs the Test.
type StreamOptions struct {
	Test
	Duration   time.Duration // zero: until the Test's Count is reached
	Interval   time.Duration // between calls of OnInterval
	OnInterval func(Span)    // may be nil
}

// A stream is one test on all the flows of a client.
type stream struct {
	StreamOptions
	client *Client
	flows  []*flow
	start  time.Time // when the first flow began
}

// A flow is the part of a stream that uses one of the client's ports.
type flow struct {
	exchange
	monitor
}

// Stream measures how fast operations arrive. It issues them for the duration,
// and then waits for those in flight, so its counts are exact.
func (c *Client) Stream(ctx context.Context, o StreamOptions) (Span, error) {
	if err := o.check(); err != nil {
		return Span{}, err
	}
	before := c.Report()
	s := &stream{StreamOptions: o, client: c}
	defer s.close()
	if err := s.begin(ctx); err != nil {
		if ctx.Err() != nil {
			err = c.unanswered()
		}
		return Span{}, err
	}
	err := s.runIntervals(ctx)
	if err == nil || ctx.Err() != nil {
		err = s.end(ctx)
	}
	whole := s.whole(before)
	if errors.As(err, new(PeerError)) {
		// Whatever held data back earlier no longer explains the rate.
		whole.Limit, whole.LimitShare = "", 0
		if s.fellSilent(err) {
			whole.Limit, whole.LimitShare = LimitOutage, shareOf(whole.Outage, time.Since(s.start))
		}
	}
	return whole, cmp.Or(err, verified(whole.Corrupt))
}

// fellSilent reports whether a stream failed because the server stopped answering.
func (s *stream) fellSilent(err error) bool {
	// ICMP can end a session before its silence is long enough to be counted.
	if complaint, ok := errors.AsType[*udpx.ICMPError](err); ok && complaint.Kind != udpx.TooBig {
		return true
	}
	return slices.ContainsFunc(s.flows, func(f *flow) bool { return f.outages.silence >= s.client.cfg.Timeout*3/4 })
}

// eachFlow runs step on all flows at once. The first error stops the others.
func (s *stream) eachFlow(ctx context.Context, step func(context.Context, *flow) error) error {
	running, ctx := errgroup.WithContext(ctx)
	for _, f := range s.flows {
		running.Go(func() error { return step(ctx, f) })
	}
	return running.Wait()
}

func (s *stream) begin(ctx context.Context) error {
	for _, t := range s.client.transports {
		s.flows = append(s.flows, &flow{monitor: monitor{transport: t}})
	}
	var first sync.Once
	return s.eachFlow(ctx, func(ctx context.Context, f *flow) (err error) {
		f.exchange, err = f.transport.begin(ctx, s.Test, s.Duration)
		first.Do(func() { s.start = time.Now() })
		f.outages = outageClock{pause: s.TimeFor(1), last: f.transport.pulse()}
		return err
	})
}

func (s *stream) close() {
	for _, f := range s.flows {
		if f.exchange != nil {
			f.close()
		}
	}
}

// runUntil keeps the flow going until the given time, or until it is finished.
func (f *flow) runUntil(ctx context.Context, until time.Time) error {
	// The server's reads and writes bring the client no completions, so nothing
	// but a timer shows that the last of them has come.
	const checkEvery = 10 * time.Millisecond
	for !f.finished() && time.Now().Before(until) {
		if err := runFor(ctx, min(checkEvery, time.Until(until)), f.turn, f.finished); err != nil {
			return err
		}
	}
	return nil
}

func (s *stream) finished() bool {
	return !slices.ContainsFunc(s.flows, func(f *flow) bool { return !f.finished() })
}

func (s *stream) runIntervals(ctx context.Context) error {
	duration, interval := cmp.Or(s.Duration, Forever), s.Interval
	if s.OnInterval == nil {
		interval = duration
	}
	var last progress
	lastCounters := s.client.Report().Client
	for from := time.Duration(0); from < duration && !s.finished(); {
		due := s.start.Add(min(from.Truncate(interval)+interval, duration))
		err := s.eachFlow(ctx, func(ctx context.Context, f *flow) error {
			return f.during(func() error { return f.runUntil(ctx, due) })
		})
		if err != nil {
			return err
		}
		to, p, counters := time.Since(s.start), s.progress(), s.client.Report().Client
		if s.OnInterval != nil {
			s.OnInterval(s.interval(from, to, p.since(last), counters.Since(lastCounters)))
		}
		from, last, lastCounters = to, p, counters
	}
	return nil
}

// end waits for what is in flight. Once ctx has ended it waits only briefly.
func (s *stream) end(ctx context.Context) error {
	grace, cancel := withGrace(ctx)
	defer cancel()
	err := s.eachFlow(grace, func(ctx context.Context, f *flow) error {
		return f.during(func() error { return f.end(ctx) })
	})
	if grace.Err() != nil {
		return nil
	}
	return err
}

func (s *stream) progress() (total progress) {
	for _, f := range s.flows {
		p := f.progress()
		p.outage = f.outages.total()
		// Where the client sends only acks, nothing updates its own round trip.
		if p.rtt.Count == 0 && (s.Mode != Reverse || s.Op == Read) {
			p.rtt = f.rtt
		}
		total = total.plus(p)
	}
	return total
}

func (s *stream) interval(from, to time.Duration, p progress, client Counters) Span {
	span := s.span(p, to-from, client, nil)
	span.From, span.To = from, to
	span.Out.Elapsed, span.In.Elapsed = to-from, to-from
	return span
}

func (s *stream) whole(before Report) Span {
	p, after, elapsed := s.progress(), s.client.Report(), time.Since(s.start)
	var server *Counters
	if after.serverTests == before.serverTests+len(s.flows) {
		server = new(after.Server.Since(*cmp.Or(before.Server, new(Counters))))
	}
	span := s.span(p, elapsed, after.Client.Since(before.Client), server)
	span.Out.Elapsed, span.In.Elapsed = max(0, p.out.last.Sub(s.start)), max(0, p.in.last.Sub(s.start))
	span.To = cmp.Or(max(span.Out.Elapsed, span.In.Elapsed), elapsed)
	return span
}

// span describes what happened in the elapsed time. The server may be nil.
func (s *stream) span(p progress, elapsed time.Duration, client Counters, server *Counters) Span {
	span := Span{
		Out: p.out, In: p.in, Corrupt: p.corrupt, Counters: client,
		Outage: min(p.outage/time.Duration(len(s.flows)), elapsed), LoadedRTT: p.rtt.mean(), LeastRTT: p.rtt.Least,
	}
	e := evidence{elapsed: elapsed, outage: span.Outage, heard: client.Packets > client.Sent, atBitRate: s.atBitRate(p, elapsed)}
	fromClient, fromServer := s.DataFrom()
	if fromClient {
		span.Senders = client
		e.senders += len(s.flows)
	}
	if server != nil {
		span.Counters = client.Plus(*server)
	}
	if server != nil && fromServer {
		span.Senders = span.Senders.Plus(*server)
		e.senders += len(s.flows)
	}
	if !fromServer || server != nil {
		span.SendersSent = span.Senders.Sent
	}
	e.limited, e.datagrams = span.Senders.Limited, p.datagrams
	span.Limit, span.LimitShare = e.limit()
	return span
}

// atBitRate reports whether about as much arrived as the test's BitRate allows.
func (s *stream) atBitRate(p progress, elapsed time.Duration) bool {
	if s.BitRate == 0 {
		return false
	}
	issuers := len(s.flows)
	if s.Mode == Bidir {
		issuers *= 2
	}
	// Each issuer may have one operation on its way.
	arrived := float64(p.out.Received+p.in.Received)/float64(issuers) + 1
	return arrived >= bitRateReached*elapsed.Seconds()*s.operationsPerSecond()
}
