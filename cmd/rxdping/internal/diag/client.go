package diag

import (
	"context"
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
	server := *flows[0].ended()
	for _, f := range flows[1:] {
		// The server's drops are those of its whole port, so each flow reports the same ones.
		theirs := *f.ended()
		theirs.SocketDrops, theirs.Drops = 0, nil
		server = server.plus(1, &theirs)
	}
	c.server = new(server.plus(1, c.server))
	return &server, nil
}

// unanswered is the error of a test that was stopped before it could begin.
func (c *Client) unanswered() error { return PeerErrorf("no answer from %v", c.cfg.Server.Addr) }
