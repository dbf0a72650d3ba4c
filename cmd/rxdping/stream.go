package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

const (
	largeSize = 1 << 20
	// The default window covers 16 MiB, which is 1 Gbit/s at over 100 ms.
	streamWindow, streamBytes = 1024, 16 << 20
	// Datagrams have no flow control, so their window is about a small socket buffer.
	datagramBytes = 256 << 10
	// verifyBytes bounds any window that needs a buffer for each operation.
	verifyBytes = 256 << 20

	maxFlows = 128
	// With -b, the default size shrinks towards minPacedSize until this many
	// operations fit in a second. Otherwise the data would leave in rare bursts.
	pacedPerSecond, minPacedSize = 100, 1 << 10
)

type streamFlags struct {
	time, interval time.Duration
	window         int
	bitRate, bytes int64
	reverse, bidir bool
}

func bwCommand(out *printer) *cobra.Command {
	cmd := streamCommand(out, largeSize)
	cmd.Use, cmd.Short = "bw HOST[:PORT]", "Measure how fast data arrives"
	cmd.Example = "  rxdping bw 192.0.2.1\n  rxdping bw -t 30 --bidir --verify 192.0.2.1\n  rxdping bw -P 4 -b 100M -n 1G 192.0.2.1"
	return cmd
}

func rateCommand(out *printer) *cobra.Command {
	cmd := streamCommand(out, smallSize)
	cmd.Use, cmd.Short = "rate HOST[:PORT]", "Measure small messages per second"
	cmd.Example = "  rxdping rate 192.0.2.1\n  rxdping rate --op atomic 192.0.2.1"
	return cmd
}

func streamCommand(out *printer, size int) *cobra.Command {
	c := &client{out: out, cfg: diag.ClientConfig{Flows: 1}}
	f := streamFlags{time: 5 * time.Second, interval: time.Second}
	sizes := func() []int { return c.sizesOr(f.defaultSize(size, c.cfg.Flows)) }
	cmd := c.command(fmt.Sprintf("bytes in each operation; a list runs each in turn (default %s)", sizeText(size)),
		func(ctx context.Context) error {
			for i, size := range sizes() {
				if i > 0 {
					out.printf("\n")
				}
				if err := c.stream(ctx, f, size); err != nil || ctx.Err() != nil {
					return err
				}
			}
			return nil
		})
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if f.bytes > 0 && cmd.Flags().Changed("time") {
			return errors.New("-n and -t do not go together: each says when to stop")
		}
		return f.check(c, sizes())
	}
	flags := cmd.Flags()
	flags.VarP(durationValue(&f.time, time.Millisecond), "time", "t", "how long to send")
	flags.VarP(value[int64]{&f.bytes, "SIZE", func(s string) (int64, error) { return parseSize(s, 1, maxCount) }},
		"bytes", "n", "send this much in all, in place of -t")
	flags.VarP(value[int64]{&f.bitRate, "RATE", parseBitRate}, "bitrate", "b", "bits a second for each flow, such as 100M; 0 is no limit")
	flags.VarP(countValue(&c.cfg.Flows, 1, maxFlows), "parallel", "P", "run N flows at once, each from its own port")
	flags.VarP(value[time.Duration]{&f.interval, "TIME", func(s string) (time.Duration, error) {
		if d, err := parseDuration(s, 0); err == nil && d == 0 {
			return 0, nil
		}
		return parseDuration(s, time.Millisecond)
	}}, "interval", "i", "the time between lines; 0 prints none")
	flags.Var(countValue(&f.window, 1, diag.MaxWindow), "window", "the most operations in flight (default 1024, or 16 MiB of them)")
	flags.BoolVarP(&f.reverse, "reverse", "R", false, "the server issues the operations")
	flags.BoolVar(&f.bidir, "bidir", false, "both ends issue them at once")
	return cmd
}

func (f streamFlags) check(c *client, sizes []int) error {
	switch {
	case f.reverse && f.bidir:
		return errors.New("--reverse and --bidir do not go together")
	case c.cfg.Datagram && (f.reverse || f.bidir):
		return errors.New("--dgram goes with neither --reverse nor --bidir: a server streams only to a client that has proved its address")
	}
	for _, size := range sizes {
		if size == 0 && (f.bitRate > 0 || f.bytes > 0) {
			return errors.New("-b and -n count bytes, so they need a size above 0")
		}
		if one := f.test(c, size).TimeFor(1); f.bytes == 0 && one >= f.time {
			return fmt.Errorf("at this -b, one operation of %s takes %s, and -t allows %s: lower -s or raise -t",
				sizeText(size), decode.Duration(one), decode.Duration(f.time))
		}
	}
	return nil
}

// defaultSize returns the command's usual size, or less if -b or -n calls for it.
func (f streamFlags) defaultSize(size, flows int) int {
	for f.bitRate > 0 && size > minPacedSize && int64(size)*8*pacedPerSecond > f.bitRate {
		size /= 2
	}
	if f.bytes > 0 {
		size = int(min(int64(size), max(smallSize, divideUp(f.bytes, int64(flows)))))
	}
	return size
}

func divideUp[T int | int64](a, b T) T { return (a + b - 1) / b }

func (f streamFlags) test(c *client, size int) diag.Test {
	t := c.testOf(size, streamWindow, streamBytes)
	t.Mode, t.BitRate, t.Duration, t.Window = diag.Forward, f.bitRate, f.time, cmp.Or(f.window, t.Window)
	switch {
	case c.cfg.Datagram:
		t.Window = cmp.Or(f.window, diag.WindowFor(size, streamWindow/4, datagramBytes))
	case t.Verify:
		t.Window = diag.WindowFor(size, t.Window, verifyBytes/c.cfg.Flows)
	}
	switch {
	case f.reverse:
		t.Mode = diag.Reverse
	case f.bidir:
		t.Mode = diag.Bidir
	}
	if f.bytes > 0 {
		t.Count, t.Duration = uint64(divideUp(f.bytes, int64(size)*int64(c.cfg.Flows))), 0
	}
	return t
}

func (c *client) stream(ctx context.Context, f streamFlags, size int) error {
	t, sum := f.test(c, size), &c.out.sum
	c.heading("%s", c.describeStream(t))
	whole, err := c.Stream(ctx, t, f.interval, c.out.printInterval)
	if whole.To == 0 { // it never began
		if ctx.Err() != nil && sum.Received > 0 {
			return nil
		}
		return err
	}
	sum.Add(whole.Counts)
	sum.Rate, sum.Limit, sum.Load = &whole.Rate, whole.Limit, &whole.Load
	c.printStream(whole)
	return err
}

var dataSources = map[string]string{"client": "the client", "server": "the server", "both": "both ends"}

func (c *client) describeStream(t diag.Test) string {
	text := fmt.Sprintf("%ss of %s, data from %s, up to %d in flight", c.noun(), sizeText(t.Size), dataSources[t.DataFrom()], t.Window)
	if t.BitRate > 0 {
		text += ", at " + decode.Rate(float64(t.BitRate))
	}
	if c.cfg.Flows > 1 {
		text += fmt.Sprintf(", on each of %d flows", c.cfg.Flows)
	}
	return text
}

func (p *printer) printInterval(s diag.Span) {
	const columns = "%13s %8s %9s %8s%s  %s\n"
	if s.From == 0 {
		p.printf(columns, "seconds", "Gbit/s", "ops/s", "trip µs", troubleHeading, "limited by")
	}
	rtt, limit := "-", "-"
	if s.LoadedRTT > 0 {
		rtt = figure(s.LoadedRTT)
	}
	if s.Limit != nil {
		limit = string(s.By)
	}
	p.printf(columns, fmt.Sprintf("%.2f-%.2f", s.From, s.To), figure(s.Gbit), figure(s.Messages), rtt, p.troubleColumns(s.Trouble), limit)
	p.event("interval", s)
}

func (c *client) printStream(s diag.Span) {
	out := c.out
	out.event("stream", s)
	out.printCounts(s.Counts, c.test.Verify)
	out.field("goodput", "%s: %s in %v", out.paint(bold, decode.Rate(s.Gbit*1e9)), decode.Bytes(s.Bytes), s.To)
	if s.Directions != nil {
		fromClient := fmt.Sprintf("%s: %s in %v", decode.Rate(s.Forward*1e9), decode.Bytes(s.ForwardBytes), s.ForwardSeconds)
		fromServer := fmt.Sprintf("%s: %s in %v", decode.Rate(s.Reverse*1e9), decode.Bytes(s.ReverseBytes), s.ReverseSeconds)
		if c.test.Op == diag.Read {
			fromClient, fromServer = fromServer, fromClient
		}
		out.field("  from client", "%s", fromClient)
		out.field("  from server", "%s", fromServer)
	}
	out.field("rate", "%s %ss/s", out.paint(bold, figure(s.Messages)), c.noun())
	if s.Resent != nil {
		out.field("resent", "%s%% of the %d packets sent", figure(100**s.Resent), s.Packets)
	}
	if s.LoadedRTT > 0 {
		out.field("round trip", "%v under load; the shortest was %v", s.LoadedRTT, s.LeastRTT)
	}
	if s.Outage > 0 {
		out.field("outage", "%s", out.paint(red, fmt.Sprint("no answer came from the server for ", s.Outage)))
	}
}
