package diag

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A Span is an interval of a stream, or all of it.
type Span struct {
	Size     int     `json:"size"`
	Mode     Mode    `json:"mode"`
	DataFrom string  `json:"data_from"`
	Window   int     `json:"window"`
	Flows    int     `json:"parallel"`
	BitRate  int64   `json:"bitrate,omitempty"`
	From     Seconds `json:"from_s"` // since the stream began
	To       Seconds `json:"to_s"`
	Counts
	Rate
	*Limit // nil if it is unknown
	Load
	Trouble // the client's in an interval, and both ends' for a whole stream
}

// A Rate is that at which the operations of both ends arrived.
type Rate struct {
	Bytes    uint64  `json:"bytes"`
	Gbit     float64 `json:"gbit_per_s"`
	Messages float64 `json:"msgs_per_s"`
	*Directions
}

// Directions has each end's operations, when both issue them. One direction may
// finish before the other, so each has its own time.
type Directions struct {
	Forward        float64 `json:"forward_gbit_per_s"`
	ForwardBytes   uint64  `json:"forward_bytes"`
	ForwardSeconds Seconds `json:"forward_seconds"`
	Reverse        float64 `json:"reverse_gbit_per_s"`
	ReverseBytes   uint64  `json:"reverse_bytes"`
	ReverseSeconds Seconds `json:"reverse_seconds"`
}

func (t Test) rate(arrived uint64, elapsed time.Duration) Rate {
	r := Rate{Bytes: arrived * uint64(t.Size)}
	if elapsed > 0 {
		r.Messages = float64(arrived) / elapsed.Seconds()
		r.Gbit = r.Messages * float64(t.Size) * 8 / 1e9
	}
	return r
}

// Load says how the path behaved under a stream.
type Load struct {
	Outage Seconds `json:"outage_s"` // for which no answer came from the server
	// Resent is a share of the Packets of the ends that sent the data. It is nil
	// unless each has told its count, which the server does when the test ends in order.
	Resent    *float64 `json:"resent_share,omitempty"`
	Packets   uint64   `json:"-"`
	LoadedRTT Micros   `json:"loaded_rtt_us,omitempty"` // the mean
	LeastRTT  Micros   `json:"least_rtt_us,omitempty"`
}

// A progress has a stream's totals so far.
type progress struct {
	out, in     Counts    // of the operations that the client issued, and that the server did
	outAt, inAt time.Time // when the last of them arrived
	outage      time.Duration
	rtt         rttSamples
	datagrams   datagramTotals
	client      Counters
}

func (p progress) plus(sign int, q progress) progress {
	observe.AddTimes(&p.out, sign, q.out)
	observe.AddTimes(&p.in, sign, q.in)
	observe.AddTimes(&p.datagrams, sign, q.datagrams)
	p.outAt, p.inAt = later(p.outAt, q.outAt), later(p.inAt, q.inAt)
	p.outage = max(0, p.outage+time.Duration(sign)*q.outage)
	p.rtt = p.rtt.plus(sign, q.rtt)
	p.client = p.client.plus(sign, &q.client)
	return p
}

func later(a, b time.Time) time.Time { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

// A stream is one test on all the flows of a client.
type stream struct {
	Test
	*Client
	start time.Time // when the first flow began
}

// Stream measures how fast operations arrive. Each flow issues them for the test's
// Duration or Count, and then waits for those in flight, so the counts are exact.
// Unless the interval is zero, it reports each one.
func (c *Client) Stream(ctx context.Context, t Test, interval time.Duration, report func(Span)) (Span, error) {
	s, before := &stream{Test: t, Client: c}, progress{client: c.Report().Client}
	var first sync.Once
	err := eachFlow(ctx, c.flows, func(ctx context.Context, f *flow) error {
		err := f.begin(ctx, t, nil)
		first.Do(func() { s.start = time.Now() })
		f.rtt, f.outages = rttSamples{}, outageClock{pause: t.TimeFor(1), last: f.pulse()}
		return err
	})
	if err != nil && ctx.Err() != nil {
		return Span{}, c.unanswered(ctx)
	} else if err != nil {
		return Span{}, err
	}
	err = s.runIntervals(ctx, interval, report)
	var server *Counters
	if err == nil || ctx.Err() != nil {
		server, err = c.end(ctx, c.flows)
	}
	whole := s.span(s.start, time.Now(), s.progress().plus(-1, before), server)
	if errors.As(err, new(PeerError)) {
		whole.Limit = nil // Whatever held data back earlier no longer explains the rate.
		if s.fellSilent(err) {
			whole.Limit = limitOf(LimitOutage, min(1, float64(whole.Outage)/time.Since(s.start).Seconds()))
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
	return slices.ContainsFunc(s.flows, func(f *flow) bool { return f.outages.silence >= s.cfg.Timeout*3/4 })
}

func (s *stream) runIntervals(ctx context.Context, interval time.Duration, report func(Span)) error {
	end, step := s.start.Add(cmp.Or(s.Duration, Forever)), cmp.Or(interval, Forever)
	unfinished := func(f *flow) bool { return !f.finished() }
	last := progress{client: s.Report().Client}
	for from := s.start; from.Before(end) && slices.ContainsFunc(s.flows, unfinished); {
		due := s.start.Add(min(from.Sub(s.start).Truncate(step)+step, end.Sub(s.start)))
		err := eachFlow(ctx, s.flows, func(ctx context.Context, f *flow) error { return f.runUntil(ctx, due, f.finished) })
		if err != nil {
			return err
		}
		now, p := time.Now(), s.progress()
		p.outAt, p.inAt = now, now // An interval's rate is over all of it.
		if interval > 0 {
			report(s.span(from, now, p.plus(-1, last), nil))
		}
		from, last = now, p
	}
	return nil
}

func (s *stream) progress() progress {
	total := progress{client: s.Report().Client}
	for _, f := range s.flows {
		p := f.progress()
		p.outage = f.outages.total()
		// Where the client sends only acks, nothing updates its own round trip.
		if s.Mode != Reverse || s.Op == Read {
			p.rtt = f.rtt
		}
		total = total.plus(1, p)
	}
	return total
}

// span describes what happened between two times. The server may be nil.
func (s *stream) span(from, now time.Time, p progress, server *Counters) Span {
	elapsed, flows := now.Sub(from), len(s.flows)
	outTook, inTook := max(0, p.outAt.Sub(from)), max(0, p.inAt.Sub(from))
	took, outage := cmp.Or(max(outTook, inTook), elapsed), min(p.outage/time.Duration(flows), elapsed)
	counts := p.out
	counts.Add(p.in)
	span := Span{
		Size: s.Size, Mode: s.Mode, DataFrom: s.DataFrom(), Window: s.Window, Flows: flows, BitRate: s.BitRate,
		From: InSeconds(from.Sub(s.start)), To: InSeconds(from.Sub(s.start) + took),
		Counts: counts, Rate: s.rate(counts.Received, took), Trouble: p.client.plus(1, server).Trouble,
		Load: Load{Outage: InSeconds(outage), LoadedRTT: InMicros(p.rtt.mean()), LeastRTT: InMicros(p.rtt.Least)},
	}
	if s.Mode == Bidir {
		out, in := s.rate(p.out.Received, outTook), s.rate(p.in.Received, inTook)
		span.Directions = &Directions{out.Gbit, out.Bytes, InSeconds(outTook), in.Gbit, in.Bytes, InSeconds(inTook)}
	}

	e := evidence{
		elapsed: elapsed, outage: outage, heard: p.client.heard(),
		atBitRate: s.atBitRate(counts.Received, elapsed), datagrams: p.datagrams,
	}
	if span.DataFrom != "server" {
		e.senders, e.Counters = flows, p.client
	}
	if span.DataFrom != "client" && server != nil {
		e.senders, e.Counters = e.senders+flows, e.plus(1, server)
	}
	if known := span.DataFrom == "client" || server != nil; known && e.Sent > 0 && !s.cfg.Datagram {
		span.Resent, span.Packets = new(float64(e.Retransmits)/float64(e.Sent)), e.Sent
	}
	span.Limit = e.limit()
	return span
}

// atBitRate reports whether about as much arrived as the test's BitRate allows.
func (s *stream) atBitRate(arrived uint64, elapsed time.Duration) bool {
	issuers := len(s.flows)
	if s.Mode == Bidir {
		issuers *= 2
	}
	// Each issuer may have one operation on its way.
	each := float64(arrived)/float64(issuers) + 1
	return s.BitRate > 0 && each >= bitRateReached*elapsed.Seconds()*s.operationsPerSecond()
}

// What can set a rate, besides rxd's own limits.
const (
	LimitSender    rxd.Limit = "sender"     // its CPU, or the test's window
	LimitRoundTrip rxd.Limit = "round_trip" // the test waits for the server's answers
	LimitOutage    rxd.Limit = "outage"     // no answer came from the server
	LimitBitRate   rxd.Limit = "bitrate"    // the test asked for no more
	LimitNetwork   rxd.Limit = "network"    // bare datagrams queued or were lost on the way
)

const (
	// minLimitShare is the part of the time, or of the datagrams, below which a
	// limit explains nothing.
	minLimitShare = 0.2
	// A span needs both of these to show a rate's cause. Fewer packets never fill
	// a path, and in less time one turn of a scheduler outweighs the rest.
	minLimitPackets, minLimitTime = 32, 10 * time.Millisecond
	// bitRateReached is the part of a BitRate that counts as reaching it.
	bitRateReached = 0.9
)

// A Limit is what set a rate.
type Limit struct {
	By    rxd.Limit `json:"limited_by"`
	Share float64   `json:"limited_share,omitempty"` // of the time; zero if it is not timed
	// Signals are what congestion control had to go by, when it is the limit.
	Signals []string `json:"congestion_signals,omitempty"`
}

func limitOf(by rxd.Limit, share float64) *Limit {
	return &Limit{By: by, Share: math.Round(share*100) / 100}
}

// Evidence is what is known of a span of a stream.
type evidence struct {
	elapsed, outage time.Duration
	heard           bool // whether any packet came from the server
	atBitRate       bool
	senders         int // how many of the sessions that sent data are summed below
	Counters
	datagrams datagramTotals
}

// limit returns what set the rate. A wrong cause is worse than none, so it
// returns nil if the evidence shows none.
func (e evidence) limit() *Limit {
	packets := cmp.Or(e.datagrams.Passed, e.Sent) // Among datagrams, Sent counts the queries too.
	switch outage := shareOf(e.outage, e.elapsed); {
	case outage >= minLimitShare:
		return limitOf(LimitOutage, outage)
	case e.atBitRate:
		return limitOf(LimitBitRate, 0)
	case e.senders == 0 || !e.heard || packets < minLimitPackets || e.elapsed < minLimitTime:
		return nil
	case e.datagrams.lostShare() >= minLimitShare:
		return limitOf(e.datagrams.lostTo(), 0)
	}
	// A sender that hears nothing fills its window, which rxd counts as
	// congestion control. That time belongs to the outage.
	senders := time.Duration(e.senders)
	by, share := LimitSender, 0.0
	for _, held := range []struct {
		limit rxd.Limit
		time  time.Duration
	}{
		{rxd.LimitWindow, e.Limited.Window}, {rxd.LimitCredit, e.Limited.Credit},
		{rxd.LimitReceiver, e.Limited.Receiver}, {rxd.LimitSocket, e.Limited.Socket},
		{e.datagrams.waitedFor(), e.datagrams.WindowFull},
	} {
		if s := shareOf(held.time/senders-e.outage, e.elapsed); s >= minLimitShare && s > share {
			by, share = held.limit, s
		}
	}
	limit := limitOf(by, share)
	if by == rxd.LimitWindow && e.ECNMarks > 0 {
		limit.Signals = append(limit.Signals, "ecn")
	}
	if by == rxd.LimitWindow && e.Lost() > 0 {
		limit.Signals = append(limit.Signals, "loss")
	}
	return limit
}

func shareOf(part, whole time.Duration) float64 { return min(1, float64(part)/float64(max(whole, 1))) }

// datagramTotals show where a stream of bare datagrams met its bottleneck.
type datagramTotals struct {
	Passed, Received uint64 // datagrams that have left the network, and those that arrived
	SocketDrops      uint64 // at the server
	WindowFull       time.Duration
	// These are sums over the queries for which the server could tell its part.
	RoundTrips, InServer, InQueues time.Duration
}

func (t datagramTotals) lostShare() float64 {
	return float64(t.Passed-min(t.Passed, t.Received)) / float64(max(t.Passed, 1))
}

// lostTo returns who dropped the datagrams. The kernel counts a whole train as
// one drop, so the server's drops cannot be subtracted from the loss.
func (t datagramTotals) lostTo() rxd.Limit {
	if t.SocketDrops > 0 {
		return rxd.LimitReceiver
	}
	return LimitNetwork
}

// waitedFor returns what kept the window full: the place where the datagrams
// waited longest, if that explains a good part of their round trip.
func (t datagramTotals) waitedFor() rxd.Limit {
	switch {
	case shareOf(max(t.InServer, t.InQueues), t.RoundTrips) < minLimitShare:
		return LimitRoundTrip
	case t.InServer > t.InQueues:
		return rxd.LimitReceiver
	}
	return LimitNetwork
}
