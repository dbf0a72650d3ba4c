package main

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

const (
	// demoLimit leaves time for a last reply and the goodbyes within 10 s, at any loss.
	demoLimit   = 7 * time.Second
	demoTimeout = 3 * time.Second
	demoSweep   = time.Second // for all sizes together
)

func demoCommand(out *printer) *cobra.Command {
	c := newClient(out)
	c.cfg.Timeout = demoTimeout
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run both ends on loopback: pings, a size sweep and a transfer",
		Example: `  rxdping demo
  rxdping demo --loss 5%
  rxdping demo --loss 5% --dgram`,
		Args:    takes(0, 0, "no arguments"),
		PreRunE: c.checkFlags,
		RunE:    func(cmd *cobra.Command, _ []string) error { return c.demo(cmd.Context()) },
	}
	cmd.Flags().Var(value[float64]{&c.loss, "SHARE", parseShare}, "loss", "lose this share of the packets each way, such as 5%")
	c.register(cmd.Flags(), "the sizes to sweep, such as 64,1k,64k")
	return cmd
}

func (c *client) demo(ctx context.Context) (err error) {
	if strings.HasPrefix(c.link, "xdp") {
		return fmt.Errorf("--link %s needs a network interface, and the demo stays on loopback: use serve with -I", c.link)
	}
	c.cfg.Endpoint, err = c.open()
	if err != nil {
		return err
	}
	// The client's capture and key log have both directions.
	serverCfg := c.cfg.Endpoint
	serverCfg.KeyLog, serverCfg.Addr = nil, "127.0.0.1:0"
	untapped, _ := c.driver() // It has just worked.
	serverCfg.Driver = diag.Lossy(untapped, c.loss)
	if c.v6 {
		serverCfg.Addr = "[::1]:0"
	}
	// Its one client may have half of the memory.
	server, err := diag.Listen(diag.ServerConfig{Endpoint: serverCfg, Memory: 2 * diag.DefaultMemory, Log: func(any) {}})
	if err != nil {
		return err
	}
	serving, stop := context.WithCancel(context.WithoutCancel(ctx)) // it outlasts Ctrl-C, for the summary
	var served sync.WaitGroup
	served.Go(func() { _ = server.Serve(serving) }) // a failure shows at the client
	defer served.Wait()
	defer stop()

	limited, cancel := context.WithTimeout(ctx, demoLimit)
	defer cancel()
	err = c.measure(limited, diag.Target{Addr: server.Endpoint().LocalAddr()}, c.demoTests)
	if err == nil && ctx.Err() == nil && (limited.Err() != nil || c.out.sum.Rate == nil) {
		return diag.PeerErrorf("too little got through for the demo to finish in time")
	}
	return err
}

func (c *client) demoTests(ctx context.Context) error {
	c.out.heading("A server and a client run on loopback, and lose %.3g%% of the packets each way.", 100*c.loss)
	sweep := c.sizesOr(smallSize, 1<<10, 16<<10, 256<<10, largeSize)
	c.sizes = nil // -s is for the sweep alone
	err := c.ping(ctx, diag.PingOptions{Count: 5, Interval: 100 * time.Millisecond, Persist: true}, false, false)
	if err != nil || ctx.Err() != nil {
		return err
	}
	err = c.lat(ctx, diag.PingOptions{Duration: demoSweep / time.Duration(len(sweep))}, sweep)
	if err != nil || ctx.Err() != nil {
		return err
	}
	c.test.Duration, c.test.Verify, c.out.sum.Verify = time.Second, true, true
	err = (&streamer{client: c, size: largeSize, interval: time.Second / 4}).streams(ctx)
	c.out.heading("Over the whole demo:")
	return err
}
