package diag

import (
	"cmp"
	"context"
	"time"
)

// A streamer is a test in which operations flow as fast as they can.
type streamer interface {
	turn(context.Context) error
	progress() progress
	end(context.Context) error
	close()
}

type progress struct {
	out, in count
	corrupt uint64
}

type count struct {
	sent, received uint64
	last           time.Time // when received last grew
}

// A Flow is the operations that one end issued in a span of time.
type Flow struct {
	Sent, Received uint64
	Elapsed        time.Duration
}

// PerSecond returns the rate at which operations arrived.
func (f Flow) PerSecond() float64 {
	if f.Elapsed <= 0 {
		return 0
	}
	return float64(f.Received) / f.Elapsed.Seconds()
}

// A Span is a part of a stream, or all of it.
type Span struct {
	From, To time.Duration // since the stream began
	Out, In  Flow          // issued by the client, and by the server
	Corrupt  uint64
	// Counters are the client's in an interval, and both ends' for a whole stream.
	Counters Counters
}

// StreamOptions describe a stream.
type StreamOptions struct {
	Test
	Duration   time.Duration
	Interval   time.Duration // between calls of OnInterval
	OnInterval func(Span)    // may be nil
}

// Stream measures how fast operations arrive. It issues them for the duration,
// and then waits for those in flight, so its counts are exact.
func (c *Client) Stream(ctx context.Context, o StreamOptions) (Span, error) {
	if err := o.check(); err != nil {
		return Span{}, err
	}
	before := c.report().Total()
	s, err := c.stream(ctx, o.Test, o.Duration)
	if err != nil {
		if ctx.Err() != nil {
			err = c.unanswered()
		}
		return Span{}, err
	}
	defer s.close()
	start := time.Now()
	err = c.intervals(ctx, s, o, start)
	if err == nil || ctx.Err() != nil {
		grace, cancel := withGrace(ctx)
		defer cancel()
		if err = s.end(grace); grace.Err() != nil {
			err = nil
		}
	}

	p := s.progress()
	flow := func(n count) Flow { return Flow{n.sent, n.received, max(0, n.last.Sub(start))} }
	whole := Span{Out: flow(p.out), In: flow(p.in), Corrupt: p.corrupt, Counters: c.report().Total().Since(before)}
	if whole.To = max(whole.Out.Elapsed, whole.In.Elapsed); whole.To == 0 {
		whole.To = time.Since(start)
	}
	return whole, cmp.Or(err, verified(p.corrupt))
}

func (c *Client) intervals(ctx context.Context, s streamer, o StreamOptions, start time.Time) error {
	if o.OnInterval == nil {
		o.Interval = o.Duration
	}
	var last progress
	counters := c.report().Client
	for from := time.Duration(0); from < o.Duration; {
		due := min(from.Truncate(o.Interval)+o.Interval, o.Duration)
		if err := runFor(ctx, due-time.Since(start), s.turn, func() bool { return false }); err != nil {
			return err
		}
		to, p, now := time.Since(start), s.progress(), c.report().Client
		flow := func(a, b count) Flow { return Flow{b.sent - a.sent, b.received - a.received, to - from} }
		if o.OnInterval != nil {
			o.OnInterval(Span{from, to, flow(last.out, p.out), flow(last.in, p.in), p.corrupt - last.corrupt, now.Since(counters)})
		}
		from, last, counters = to, p, now
	}
	return nil
}
