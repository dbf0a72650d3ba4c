package diag

import (
	"cmp"
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// ClientConfig describes a client.
type ClientConfig struct {
	Server netip.AddrPort
	Name   string // that Server was looked up by, if any; its certificate must have it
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
	transports []transport // one for each flow
	cfg        ClientConfig
}

// A serverRecord is what a transport has learned about its server.
type serverRecord struct {
	version  string
	counters *Counters // summed over the tests that ended in order
	tests    int       // how many those are
}

func (s *serverRecord) addTest(c Counters) {
	s.counters = new(c.Plus(*cmp.Or(s.counters, new(Counters))))
	s.tests++
}

// report returns the server's part of a Report.
func (s *serverRecord) report() Report {
	return Report{Server: s.counters, ServerVersion: s.version, serverTests: s.tests}
}

// A transport is rxd or bare datagrams.
type transport interface {
	// begin starts a test. A stream may say how long it is to run.
	begin(context.Context, Test, time.Duration) (exchange, error)
	pulse() pulse // safe on any goroutine
	report() Report
	close()
}

// An exchange is the client's side of a test that has begun.
type exchange interface {
	turn(context.Context) error
	end(context.Context) error
	close()

	// These are for round trips, in which each operation has an answer.
	ready() bool // whether there is room to send
	send(now time.Time) (seq uint64, err error)
	onReply(func(seq uint64, intact bool)) // sets the function that turn calls for each reply

	// These are for a stream, in which operations follow each other without waiting.
	finished() bool // whether the test has a Count, and has reached it
	progress() progress
}

// Dial opens a client. It sends nothing until the first test.
func Dial(cfg ClientConfig) (*Client, error) {
	c := &Client{cfg: cfg}
	for range max(cfg.Flows, 1) {
		t, err := dialTransport(cfg)
		if err != nil {
			c.Close()
			return nil, err
		}
		c.transports = append(c.transports, t)
	}
	return c, nil
}

func dialTransport(cfg ClientConfig) (transport, error) {
	if cfg.Datagram {
		return dialDatagram(cfg)
	}
	return dialReliable(cfg)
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
	r := c.transports[0].report()
	for _, t := range c.transports[1:] {
		r.addFlow(t.report())
	}
	return r
}

// Close says goodbye to the server and frees the endpoints.
func (c *Client) Close() {
	var closing sync.WaitGroup
	for _, t := range c.transports {
		closing.Go(t.close)
	}
	closing.Wait()
}

// graceTime is how long an interrupted test has to collect the server's counts.
const graceTime = time.Second

// withGrace returns a context that ends a little after ctx.
func withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	grace, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(graceTime, cancel) })
	return grace, func() { stop(); cancel() }
}

// unanswered is the error of a test that was stopped before it could begin.
func (c *Client) unanswered() error { return peerErrorf("no answer from %v", c.cfg.Server) }
