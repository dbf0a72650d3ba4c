package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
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
	f := clientFlags{timeout: demoTimeout, flows: 1}
	var loss float64
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run both ends on loopback: pings, a size sweep and a transfer",
		Example: `  rxdping demo
  rxdping demo --loss 5%
  rxdping demo --loss 5% --dgram`,
		Args: takes(0, 0, "no arguments"),
		RunE: func(cmd *cobra.Command, _ []string) error { return demo(cmd.Context(), out, &f, loss) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.Var(value[float64]{&loss, "SHARE", parseShare}, "loss", "lose this share of the packets each way, such as 5%")
	f.register(flags, out, "the sizes to sweep, such as 64,1k,64k")
	return cmd
}

func demo(ctx context.Context, out *printer, f *clientFlags, loss float64) error {
	if strings.HasPrefix(f.link, "xdp") {
		return fmt.Errorf("--link %s needs a network interface, and the demo stays on loopback: use serve with -I", f.link)
	}
	if err := f.check(); err != nil {
		return err
	}
	cfg, err := f.openUntapped(out)
	if err != nil {
		return err
	}
	if loss > 0 {
		cfg.Driver = diag.Lossy(cfg.Driver, loss)
	}
	serverCfg := cfg
	serverCfg.KeyLog = nil // the client's log has the keys of both directions
	serverCfg.Addr = "127.0.0.1:0"
	if f.v6 {
		serverCfg.Addr = netip.AddrPortFrom(netip.IPv6Loopback(), 0).String()
	}
	server, err := diag.Listen(diag.ServerConfig{Endpoint: serverCfg, Memory: 2 * diag.DefaultMemory}) // Its one client may have half.
	if err != nil {
		return err
	}
	serving, stop := context.WithCancel(context.WithoutCancel(ctx)) // it outlasts Ctrl-C, for the summary
	var served sync.WaitGroup
	served.Go(func() { _ = server.Serve(serving) }) // a failure shows at the client
	defer served.Wait()
	defer stop()

	cfg.Driver, err = f.tap(out, cfg.Driver)
	if err != nil {
		return err
	}
	s, err := f.dial(out, cfg, server.Link().LocalAddr, "")
	if err != nil {
		return err
	}
	out.printf("A server and a client run in this process, on loopback.\n")
	if loss > 0 {
		out.printf("They lose %.3g%% of the packets each way.\n", 100*loss)
	}
	limited, cancel := context.WithTimeout(ctx, demoLimit)
	defer cancel()
	err = s.demo(limited)
	if err == nil && ctx.Err() == nil && (limited.Err() != nil || s.sum.rateJSON == nil) {
		err = diag.PeerError{Err: errors.New("too little got through for the demo to finish in time")}
	}
	s.finish()
	return err
}

func (s *session) demo(ctx context.Context) error {
	f := s.flags
	sweep := f.sizesOr(smallSize, 1<<10, 16<<10, 256<<10, largeSize)
	f.sizes = nil // -s is for the sweep alone
	for _, step := range []func() error{
		func() error {
			return s.ping(ctx, pingFlags{count: 5, interval: 100 * time.Millisecond}, f.sizesOr(smallSize)[0])
		},
		func() error {
			s.sum.rttJSON = nil // the sweep's first size has far more samples than the pings
			return s.lat(ctx, latFlags{time: demoSweep / time.Duration(len(sweep))}, sweep)
		},
		func() error {
			f.verify, s.sum.Verify = true, true
			return s.stream(ctx, streamFlags{time: time.Second, interval: time.Second / 4}, f.sizesOr(largeSize)[0])
		},
	} {
		s.out.printf("\n")
		if err := step(); err != nil || ctx.Err() != nil {
			return err
		}
	}
	s.out.printf("\nOver the whole demo:\n")
	return nil
}
