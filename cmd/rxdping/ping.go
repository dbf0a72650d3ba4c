package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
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
	c := newClient(out)
	o := diag.PingOptions{Interval: time.Second, Persist: true}
	var hostsFile string
	var quiet, flood bool
	ping := func(ctx context.Context) error { return c.ping(ctx, o, quiet, flood) }
	cmd := c.command("bytes in each ping (default 64)", ping)
	cmd.Use, cmd.Short = "ping HOST[:PORT]...", `Ping a host, or several; the same as "rxdping HOST..."`
	cmd.Args = cobra.ArbitraryArgs
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 && hostsFile == "" {
			return fmt.Errorf("%s needs one host or more, such as 192.0.2.1 or [::1]:7471 (see %q)", cmd.Name(), cmd.CommandPath()+" --help")
		}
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
		if err != nil {
			return err
		}
		return c.pingHosts(cmd.Context(), hosts, o)
	}
	flags := cmd.Flags()
	registerHosts(flags, &hostsFile)
	flags.VarP(countValue(&o.Count, 1, maxCount), "count", "c", "stop after N pings (default 5 for several hosts); with -w, after N replies")
	flags.VarP(durationValue(&o.Interval, 0, maxDuration), "interval", "i", "the time between pings; 0 sends on each reply")
	flags.VarP(durationValue(&o.Deadline, 0, maxDuration), "deadline", "w", "stop after this long; until then, wait for a server that is not there")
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

	c.heading("%ss of %s; times are full round trips", c.noun, sizeText(t.Size))
	p, err := c.Ping(ctx, t, o)
	out.sum.Times = p.Times
	c.count(p.Counts, &diag.Limit{By: diag.LimitRoundTrip})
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
		resends, damage := c.Report().Client.Retransmits-counted, ""
		counted += resends
		if r.Corrupt > 0 {
			damage = out.paint(red, " corrupt")
		}
		out.printf("%d bytes from %v: seq=%d time=%v resends=%s%s\n", size, out.sum.Peer, r.Seq, r.RTT, out.trouble(0, resends), damage)
		out.event("reply", replyJSON{r, size, resends})
	}
}

const (
	latTime   = 500 * time.Millisecond
	latWarmup = 20 * time.Millisecond
	// latWindow gives the server a spare receive while an echo awaits its ack.
	latWindow, latBytes = 8, 1 << 20
	histogramRows       = 12
	histogramWidth      = 40
	latColumns          = "%8s %7s %7s %7s %7s %8s %7s%s\n"
)

var latSizes = []int{smallSize, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20}

func latCommand(out *printer) *cobra.Command {
	c := newClient(out)
	var o diag.PingOptions
	cmd := c.command("sizes in bytes, such as 64,1k,64k; one gives a histogram (default 64 to 1MiB)",
		func(ctx context.Context) error { return c.lat(ctx, o, c.sizesOr(latSizes...)) })
	cmd.Use, cmd.Short = "lat HOST[:PORT]", "Measure the round trip for each size"
	cmd.Example = "  rxdping lat 192.0.2.1\n  rxdping lat -s 8 --op read -c 1e5 192.0.2.1"
	cmd.Flags().VarP(countValue(&o.Count, 1, maxCount), "count", "c", "stop each size after N round trips")
	cmd.Flags().VarP(durationValue(&o.Duration, time.Millisecond, maxDuration), "time", "t", "stop each size after this long (default 500ms, without -c)")
	return cmd
}

type latencyJSON struct {
	Size int `json:"size"`
	diag.Pings
	Histogram []diag.Bucket `json:"histogram,omitempty"`
}

func (c *client) lat(ctx context.Context, o diag.PingOptions, sizes []int) (err error) {
	out := c.out
	c.heading("%ss, one at a time; times are full round trips", c.noun)
	o.Warmup, o.Flood, o.Interval = latWarmup, true, diag.Forever
	if o.Count == 0 {
		o.Duration = cmp.Or(o.Duration, latTime)
	}
	var total diag.Counts
	for i, size := range sizes {
		row := latencyJSON{Size: size}
		row.Pings, err = c.Ping(ctx, c.testOf(row.Size, latWindow, latBytes), o)
		total.Add(row.Counts)
		if row.Received == 0 {
			break
		}
		if i == 0 {
			out.sum.Times = row.Times
			out.printf(latColumns, "size", "trips", "min µs", "p50 µs", "p99 µs", "p99.9 µs", "max µs", troubleHeading)
		}
		out.printf(latColumns, sizeText(row.Size), fmt.Sprint(row.Received),
			figure(row.Min), figure(row.P50), figure(row.P99), figure(row.P999), figure(row.Max), out.troubleColumns(row.Trouble))
		if len(sizes) == 1 {
			row.Histogram = row.Buckets(histogramRows)
			out.printHistogram(row.Histogram)
		}
		out.event("latency", row)
		if err != nil || ctx.Err() != nil {
			break
		}
	}
	c.count(total, &diag.Limit{By: diag.LimitRoundTrip})
	return err
}

func (p *printer) printHistogram(buckets []diag.Bucket) {
	most := slices.MaxFunc(buckets, func(a, b diag.Bucket) int { return cmp.Compare(a.Count, b.Count) }).Count
	p.printf("\n%9s%9s\n", "up to µs", "trips")
	for _, b := range buckets {
		bar := strings.Repeat("#", int(divideUp(b.Count*histogramWidth, most))) // rounded up, so that the tail shows
		p.printf("%9s%9d  %s\n", figure(b.UpTo), b.Count, p.paint(cyan, bar))
	}
}
