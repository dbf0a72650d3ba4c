package diag

import (
	"context"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// ClientConfig describes a client.
type ClientConfig struct {
	Server netip.AddrPort
	// Endpoint is the client's own. With Datagram, only Addr and Driver count.
	Endpoint rxd.Config
	Datagram bool          // bare udpx, with no reliability
	Timeout  time.Duration // for an answer
}

// A Client runs tests against one server, one at a time. When a test's context
// ends, it stops early and returns what it has measured, which is no error.
type Client struct {
	transport
	cfg ClientConfig
}

// A transport is rxd or bare datagrams.
type transport interface {
	probe(context.Context, Test) (prober, error)
	stream(context.Context, Test, time.Duration) (streamer, error)
	report() Report
	close()
}

// Dial opens a client. It sends nothing until the first test.
func Dial(cfg ClientConfig) (c *Client, err error) {
	c = &Client{cfg: cfg}
	if cfg.Datagram {
		c.transport, err = dialDatagram(cfg)
	} else {
		c.transport, err = dialReliable(cfg)
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Report returns the totals so far. It works after Close too.
func (c *Client) Report() Report { return c.report() }

// Close says goodbye to the server and frees the endpoint.
func (c *Client) Close() { c.close() }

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
