package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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

// A streamer is a client with the flags of bw and rate. Its test holds -t, -b and --window.
type streamer struct {
	*client
	size           int // the command's usual one
	interval       time.Duration
	bytes          int64
	reverse, bidir bool
}

// streamCommand returns bw or rate, whose examples show the given flags among others.
func streamCommand(out *printer, name, short string, size int, example string) *cobra.Command {
	c := &streamer{client: newClient(out), size: size, interval: time.Second}
	c.test.Duration = 5 * time.Second
	cmd := c.command(fmt.Sprintf("bytes in each operation; a list runs each in turn (default %s)", sizeText(size)), c.streams)
	cmd.Use, cmd.Short, cmd.PreRunE = name+" HOST[:PORT]", short, c.checkStream
	cmd.Example = fmt.Sprintf(`  rxdping %s 192.0.2.1
  rxdping %[1]s %[2]s 192.0.2.1
  rxdping %[1]s -P 4 -b 100M -n 1G 192.0.2.1`, name, example)
	flags := cmd.Flags()
	flags.VarP(durationValue(&c.test.Duration, time.Millisecond, maxDuration), "time", "t", "how long to send")
	flags.VarP(sizeValue(&c.bytes, 1, maxCount), "bytes", "n", "send this much in all, in place of -t")
	flags.VarP(value[int64]{&c.test.BitRate, "RATE", parseBitRate}, "bitrate", "b", "bits a second for each flow, such as 100M; 0 is no limit")
	flags.VarP(countValue(&c.cfg.Flows, 1, maxFlows), "parallel", "P", "run N flows at once, each from its own port")
	flags.VarP(durationValue(&c.interval, 0, maxDuration), "interval", "i", "the time between lines; 0 prints none")
	flags.Var(countValue(&c.test.Window, 1, diag.MaxWindow), "window", "the most operations in flight (default 1024, or 16 MiB of them)")
	flags.BoolVarP(&c.reverse, "reverse", "R", false, "the server issues the operations")
	flags.BoolVar(&c.bidir, "bidir", false, "both ends issue them at once")
	return cmd
}

func (c *streamer) checkStream(cmd *cobra.Command, args []string) error {
	switch {
	case c.bytes > 0 && cmd.Flags().Changed("time"):
		return errors.New("-n and -t do not go together: each says when to stop")
	case c.interval > 0 && c.interval < time.Millisecond:
		return errors.New("-i/--interval: want 0 or a time of at least 1ms, such as 0.2 or 200ms")
	case c.reverse && c.bidir:
		return errors.New("--reverse and --bidir do not go together")
	case c.cfg.Datagram && (c.reverse || c.bidir):
		return errors.New("--dgram goes with neither --reverse nor --bidir: a server streams only to a client that has proved its address")
	case slices.Contains(c.sizes, 0) && (c.test.BitRate > 0 || c.bytes > 0):
		return errors.New("-b and -n count bytes, so they need a size above 0")
	}
	largest := c.streamTest(slices.Max(c.streamSizes()))
	if one := largest.TimeFor(1); c.bytes == 0 && one >= largest.Duration {
		return fmt.Errorf("at this -b, one operation of %s takes %s, and -t allows %s: lower -s or raise -t",
			sizeText(largest.Size), decode.Duration(one), decode.Duration(largest.Duration))
	}
	return c.checkFlags(cmd, args)
}

// streamSizes returns -s or the command's usual size, which is less if -b or -n calls for it.
func (c *streamer) streamSizes() []int {
	size := int64(c.size)
	for c.test.BitRate > 0 && size > minPacedSize && size*8*pacedPerSecond > c.test.BitRate {
		size /= 2
	}
	if c.bytes > 0 {
		size = min(size, max(smallSize, divideUp(c.bytes, int64(c.cfg.Flows))))
	}
	return c.sizesOr(int(size))
}

func divideUp[T int | int64](a, b T) T { return (a + b - 1) / b }

func (c *streamer) streamTest(size int) diag.Test {
	t := c.testOf(size, streamWindow, streamBytes)
	switch {
	case c.cfg.Datagram:
		t = c.testOf(size, streamWindow/4, datagramBytes)
	case t.Verify:
		t.Window = windowFor(size, t.Window, verifyBytes/c.cfg.Flows)
	}
	switch {
	case c.reverse:
		t.Mode = diag.Reverse
	case c.bidir:
		t.Mode = diag.Bidir
	}
	if c.bytes > 0 {
		t.Count, t.Duration = uint64(divideUp(c.bytes, int64(size)*int64(c.cfg.Flows))), 0
	}
	return t
}

// streams runs a stream of each size.
func (c *streamer) streams(ctx context.Context) error {
	sum := &c.out.sum
	for _, size := range c.streamSizes() {
		t := c.streamTest(size)
		c.heading("%s", c.describeStream(t))
		whole, err := c.Stream(ctx, t, c.interval, c.out.printInterval)
		if whole.To > 0 { // it began
			sum.Rate, sum.Load = &whole.Rate, &whole.Load
			c.count(whole.Counts, whole.Limit)
			c.printStream(whole)
		}
		if err != nil || ctx.Err() != nil {
			return err
		}
	}
	return nil
}

var dataSources = map[string]string{"client": "the client", "server": "the server", "both": "both ends"}

func (c *client) describeStream(t diag.Test) string {
	text := fmt.Sprintf("%ss of %s, data from %s, up to %d in flight", c.noun, sizeText(t.Size), dataSources[t.DataFrom()], t.Window)
	if t.BitRate > 0 {
		text += ", at " + decode.Rate(float64(t.BitRate))
	}
	if c.cfg.Flows > 1 {
		text += fmt.Sprintf(", on each of %d flows", c.cfg.Flows)
	}
	return text
}

func (p *printer) printInterval(s diag.Span) {
	const columns = "%13s %8s %9s %9v%s  %s\n"
	if s.From == 0 {
		p.printf(columns, "seconds", "Gbit/s", "ops/s", "trip", troubleHeading, "limited by")
	}
	limit := cmp.Or(s.Limit, &diag.Limit{By: "-"}).By
	p.printf(columns, fmt.Sprintf("%.2f-%.2f", s.From, s.To), figure(s.Gbit), figure(s.Messages), s.LoadedRTT, p.troubleColumns(s.Trouble), limit)
	p.event("interval", s)
}

func (c *client) printStream(s diag.Span) {
	out := c.out
	out.event("stream", s)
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
	out.field("rate", "%s %ss/s", out.paint(bold, figure(s.Messages)), c.noun)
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
