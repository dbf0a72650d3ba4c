package diag

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/udpfab/udpfab/rxd"
)

// A Target is a server.
type Target struct {
	Addr netip.AddrPort `json:"addr"`
	Name string         `json:"name,omitempty"` // that Addr was looked up by, if any; its certificate must have it
}

// ClientConfig describes a client.
type ClientConfig struct {
	Server Target
	// Endpoint is the client's own. With Datagram, only Addr and Driver count.
	Endpoint rxd.Config
	Datagram bool          // bare udpx, with no reliability
	Timeout  time.Duration // for an answer
	// Flows is how many endpoints a stream uses at once, each with a port of its
	// own. Zero means one. Pings use the first.
	Flows int
}

// A Client runs tests against one server, one at a time. When a test's context
// ends, it stops early and returns what it has measured, which is no error.
type Client struct {
	cfg    ClientConfig
	flows  []*flow
	server *Counters // summed over the tests that ended in order
}

// A transport is rxd or bare datagrams. It runs one test at a time.
type transport interface {
	// begin abandons any earlier test, and starts one. Only round trips have replies.
	begin(context.Context, Test, replyFunc) error
	turn(context.Context) error
	stop()            // begins to end the test, which takes further turns
	ended() *Counters // the server's, once the test is over
	pulse() pulse
	report() Report
	close()

	// These are for round trips, in which each operation has an answer.
	ready() bool // whether there is room to send
	send(now time.Time) (seq uint64, err error)

	// These are for a stream, in which operations follow each other without waiting.
	finished() bool // whether the test has a Count, and has reached it
	progress() progress
}

type replyFunc func(seq uint64, intact bool)

// Dial opens a client. It sends nothing until the first test.
func Dial(cfg ClientConfig) (*Client, error) {
	c, dial := &Client{cfg: cfg}, dialReliable
	if cfg.Datagram {
		dial = dialDatagram
	}
	for range max(cfg.Flows, 1) {
		t, err := dial(cfg)
		if err != nil {
			c.Close()
			return nil, err
		}
		c.flows = append(c.flows, &flow{transport: t})
	}
	return c, nil
}

// ClientAddress returns where a client of the server should bind. A client of a
// loopback address binds to loopback, so that other hosts cannot reach it.
func ClientAddress(server netip.Addr) string {
	switch {
	case server.IsLoopback() && server.Is4():
		return "127.0.0.1:0"
	case server.IsLoopback():
		return "[::1]:0"
	case server.Is4():
		return "0.0.0.0:0"
	}
	return "[::]:0"
}

// Report returns the totals so far. It works after Close too.
func (c *Client) Report() Report {
	r := c.flows[0].report()
	r.Server, r.Paths = c.server, slices.Clone(r.Paths)
	for _, f := range c.flows[1:] {
		other := f.report()
		r.Client = r.Client.plus(1, &other.Client)
		for i := range min(len(r.Paths), len(other.Paths)) {
			r.Paths[i].BytesSent += other.Paths[i].BytesSent
		}
	}
	return r
}

// Close says goodbye to the server and frees the endpoints.
func (c *Client) Close() {
	var closing sync.WaitGroup
	for _, f := range c.flows {
		closing.Go(f.close)
	}
	closing.Wait()
}

// Silent reports whether a test failed without one packet coming back.
func (c *Client) Silent(err error) bool {
	return errors.As(err, new(PeerError)) && !c.Report().Client.heard()
}

// eachFlow runs step on the flows at once. The first error stops the others.
func eachFlow(ctx context.Context, flows []*flow, step func(context.Context, *flow) error) error {
	running, ctx := errgroup.WithContext(ctx)
	for _, f := range flows {
		running.Go(func() error { return step(ctx, f) })
	}
	return running.Wait()
}

// graceTime is how long an interrupted test has to collect the server's counts.
const graceTime = time.Second

// end waits for what is in flight, and returns the server's counters. Once ctx has
// ended it waits only briefly, and may return neither those nor an error.
func (c *Client) end(ctx context.Context, flows []*flow) (*Counters, error) {
	grace, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(graceTime, cancel) })()
	err := eachFlow(grace, flows, func(ctx context.Context, f *flow) error { return f.end(ctx, c.cfg) })
	if err != nil && grace.Err() != nil {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var server Counters
	for _, f := range flows {
		server.SocketDrops, server.Drops = 0, nil // These are of its whole port, so each flow reports the same ones.
		server = f.ended().plus(1, &server)
	}
	c.server = new(server.plus(1, c.server))
	return &server, nil
}

// unanswered is the error of a test that had no answer. It is none if an interrupt came between two tests.
func (c *Client) unanswered(ctx context.Context) error {
	if ctx.Err() != nil && c.server != nil {
		return nil
	}
	return PeerErrorf("no answer from %v", c.cfg.Server.Addr)
}

const (
	// sampleEvery is how often a stream's session is looked at. The server's reads
	// and writes bring the client no completions, so nothing else shows that the
	// last of them has come.
	sampleEvery = 10 * time.Millisecond
	// A silence is an outage once it has lasted both minOutage and
	// outageRoundTrips. Recovery from ordinary loss takes less.
	minOutage        = 250 * time.Millisecond
	outageRoundTrips = 4
)

// A flow is one of a client's endpoints, and what its path has shown in a stream.
type flow struct {
	transport
	outages outageClock
	rtt     rttSamples
}

// runUntil keeps the test going until the given time, or until done reports true.
func (f *flow) runUntil(ctx context.Context, until time.Time, done func() bool) (err error) {
	for now := time.Now(); err == nil && !done() && now.Before(until); now = time.Now() {
		err = runFor(ctx, min(sampleEvery, until.Sub(now)), f.turn, done)
		p := f.pulse()
		if p.heard != f.outages.last.heard {
			f.rtt.add(p)
		}
		f.outages.advance(time.Since(now), p)
	}
	return err
}

// end waits until the test is over. The transport notices a dead server, so
// this only gives up on a live one that moves no data.
func (f *flow) end(ctx context.Context, cfg ClientConfig) error {
	const keepAlives = 16 << 10 // more bytes than an idle session moves in that time
	patience, over := patienceFor(cfg.Timeout), func() bool { return f.ended() != nil }
	f.stop()
	for {
		before := f.pulse().moved
		if err := f.runUntil(ctx, time.Now().Add(patience), over); err != nil || over() {
			return err
		}
		if f.pulse().moved-before < keepAlives {
			return stalled(cfg.Server, patience)
		}
	}
}

// A pulse is the state of the path to the server.
type pulse struct {
	heard, moved  uint64        // packets received so far, and bytes in both directions
	rtt, leastRTT time.Duration // zero if unknown
	unanswered    time.Duration // how long the server has owed an ack
}

// rttSamples sum up the round trips that were seen during a stream.
type rttSamples struct {
	Count int           `json:"count"`
	Sum   time.Duration `json:"sum_ns"`
	Least time.Duration `json:"least_ns"`
}

func (s *rttSamples) add(p pulse) {
	if p.rtt > 0 {
		*s = s.plus(1, rttSamples{1, p.rtt, p.leastRTT})
	}
}

func (s rttSamples) plus(sign int, t rttSamples) rttSamples {
	if s.Least == 0 || t.Least > 0 && t.Least < s.Least {
		s.Least = t.Least
	}
	return rttSamples{s.Count + sign*t.Count, s.Sum + time.Duration(sign)*t.Sum, s.Least}
}

func (s rttSamples) mean() time.Duration { return s.Sum / time.Duration(max(s.Count, 1)) }

// An outageClock adds up the silences that are long enough to be outages.
type outageClock struct {
	pause   time.Duration // between a paced stream's operations, when silence is normal
	last    pulse
	silence time.Duration // since the last packet
	past    time.Duration // the outages that are over
}

// advance takes note of a pulse, read the given time after the one before.
func (c *outageClock) advance(elapsed time.Duration, p pulse) {
	// A server that cannot hear us may still be heard. The count falls to zero when the session ends.
	heard := p.heard > c.last.heard && p.unanswered < max(minOutage/2, 2*p.rtt)
	// The packet that ends a silence may show that the round trip was that long.
	c.last = p
	if heard {
		c.past, c.silence = c.total(), 0
		return
	}
	// If this process was stopped, it cannot tell whether the server was silent.
	c.silence += min(elapsed, minOutage/2)
}

func (c *outageClock) total() time.Duration {
	if silence := c.silence - c.pause; silence >= max(minOutage, outageRoundTrips*c.last.rtt) {
		return c.past + silence
	}
	return c.past
}
