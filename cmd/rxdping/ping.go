package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

const (
	smallSize = 64
	// floodInterval makes a flood send at least a hundred a second, as ping -f does.
	floodInterval = 10 * time.Millisecond
	// Pings may be on their way together, up to these limits.
	pingWindow, pingBytes = 256, 16 << 20
)

func pingCommand(out *printer) *cobra.Command {
	c := &client{out: out}
	o := diag.PingOptions{Interval: time.Second, Persist: true}
	var hostsFile string
	var quiet, flood bool
	ping := func(ctx context.Context) error { return c.ping(ctx, o, quiet, flood) }
	cmd := c.command("bytes in each ping (default 64)", ping)
	cmd.Use, cmd.Short = "ping HOST[:PORT]...", `Ping a host, or several; the same as "rxdping HOST..."`
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if hostsFile != "" {
			return nil
		}
		return takes(1, math.MaxInt, "one host or more, such as 192.0.2.1 or [::1]:7471")(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(c.sizes) > 1 {
			return errors.New(`-s/--size: a ping has one size, such as 1400; "rxdping lat" takes a list`)
		}
		if err := c.checkNotMistyped(cmd, args); err != nil {
			return err
		}
		several := len(args) > 1 || hostsFile != ""
		switch {
		case cmd.Flags().Changed("interval"):
		case flood:
			o.Interval = 0
		case several:
			o.Interval = hostsInterval
		}
		o.Flood, o.Interval = o.Interval == 0, cmp.Or(o.Interval, floodInterval)
		if !several {
			return c.run(cmd.Context(), args[0], ping)
		}
		hosts, err := listHosts(args, hostsFile)
		if err := cmp.Or(err, c.check()); err != nil {
			return err
		}
		return c.pingHosts(cmd.Context(), hosts, o)
	}
	flags := cmd.Flags()
	registerHosts(flags, &hostsFile)
	flags.VarP(countValue(&o.Count, 1, maxCount), "count", "c", "stop after N pings (default 5 for several hosts); with -w, after N replies")
	flags.VarP(durationValue(&o.Interval, 0), "interval", "i", "the time between pings; 0 sends on each reply")
	flags.VarP(durationValue(&o.Deadline, 0), "deadline", "w", "stop after this long; until then, wait for a server that is not there")
	flags.BoolVarP(&quiet, "quiet", "q", false, "print only the summary")
	flags.BoolVarP(&flood, "flood", "f", false, "send as fast as replies come, and show a dot for each that has not")
	return cmd
}

func (c *client) pingTest() diag.Test {
	return c.testOf(c.sizesOr(smallSize)[0], pingWindow, pingBytes)
}

type replyJSON struct {
	diag.Reply
	Size        int    `json:"size"`
	Retransmits uint64 `json:"retransmits"`
}

type lostJSON struct {
	Seq   uint64 `json:"seq"`
	Error string `json:"error"`
}

func (c *client) ping(ctx context.Context, o diag.PingOptions, quiet, flood bool) error {
	out, t := c.out, c.pingTest()
	switch {
	case quiet:
	case !flood:
		o.OnReply = c.replyPrinter(t.Size)
	case out.terminal:
		o.OnSend = func() { out.printf(".") }
		o.OnReply = func(r diag.Reply) {
			if r.Err == nil {
				out.printf("\b \b")
			}
		}
	}

	c.heading("%ss of %s; times are full round trips", c.noun(), sizeText(t.Size))
	p, err := c.Ping(ctx, t, o)
	out.sum.Add(p.Counts)
	out.sum.Times, out.sum.Limit = p.Times, &diag.Limit{By: diag.LimitRoundTrip}
	if p.Sent > 0 {
		out.printCounts(p.Counts, t.Verify)
	}
	if p.Received > 0 {
		out.field("round trip", "min %v, mean %v, p50 %v, p99 %v, max %v", p.Min, p.Mean, p.P50, p.P99, p.Max)
	}
	return err
}

func (c *client) replyPrinter(size int) func(diag.Reply) {
	out, counted := c.out, c.Report().Client.Retransmits
	return func(r diag.Reply) {
		if why := diag.ErrorText(r.Err); why != "" {
			out.printf("%s", decode.WrapText("", 2, out.paint(red, fmt.Sprintf("seq=%d lost: %s", r.Seq, why))))
			out.event("lost", lostJSON{r.Seq, why})
			return
		}
		resends, notes := c.Report().Client.Retransmits-counted, ""
		counted += resends
		if resends > 0 {
			notes += out.paint(yellow, fmt.Sprint(" resends=", resends))
		}
		if r.Corrupt > 0 {
			notes += out.paint(red, " corrupt")
		}
		out.printf("%d bytes from %v: seq=%d time=%v%s\n", size, out.sum.Peer, r.Seq, r.RTT, notes)
		out.event("reply", replyJSON{r, size, resends})
	}
}
