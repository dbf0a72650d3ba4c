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
	client := clientFlags{flows: 1}
	f := streamFlags{time: 5 * time.Second, interval: time.Second}
	sizes := func() []int { return client.sizesOr(f.defaultSize(size, client.flows)) }
	cmd := client.command(out, fmt.Sprintf("bytes in each operation; a list runs each in turn (default %s)", sizeText(size)),
		func(ctx context.Context, s *session) error {
			for i, size := range sizes() {
				if i > 0 {
					out.printf("\n")
				}
				if err := s.stream(ctx, f, size); err != nil || ctx.Err() != nil {
					return err
				}
			}
			return nil
		})
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if f.bytes > 0 && cmd.Flags().Changed("time") {
			return errors.New("-n and -t do not go together: each says when to stop")
		}
		if f.bytes > 0 {
			f.time = 0
		}
		return f.check(&client, sizes())
	}
	flags := cmd.Flags()
	flags.VarP(durationValue(&f.time, time.Millisecond), "time", "t", "how long to send")
	flags.VarP(value[int64]{&f.bytes, "SIZE", func(s string) (int64, error) { return parseSize(s, 1, maxCount) }},
		"bytes", "n", "send this much in all, in place of -t")
	flags.VarP(value[int64]{&f.bitRate, "RATE", parseBitRate}, "bitrate", "b", "bits a second for each flow, such as 100M; 0 is no limit")
	flags.VarP(countValue(&client.flows, 1, maxFlows), "parallel", "P", "run N flows at once, each from its own port")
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

func (f streamFlags) check(client *clientFlags, sizes []int) error {
	switch {
	case f.reverse && f.bidir:
		return errors.New("--reverse and --bidir do not go together")
	case client.dgram && (f.reverse || f.bidir):
		return errors.New("--dgram goes with neither --reverse nor --bidir: a server streams only to a client that has proved its address")
	}
	for _, size := range sizes {
		if size == 0 && (f.bitRate > 0 || f.bytes > 0) {
			return errors.New("-b and -n count bytes, so they need a size above 0")
		}
		if one := f.test(client, size).TimeFor(1); f.time > 0 && one >= f.time {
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

func divideUp(a, b int64) int64 { return (a + b - 1) / b }

func (f streamFlags) test(client *clientFlags, size int) diag.Test {
	t := client.test(diag.Forward, size, cmp.Or(f.window, diag.WindowFor(size, streamWindow, streamBytes)))
	switch {
	case client.dgram:
		t.Window = cmp.Or(f.window, diag.WindowFor(size, streamWindow/4, datagramBytes))
	case t.Verify:
		t.Window = diag.WindowFor(size, t.Window, verifyBytes/client.flows)
	}
	switch {
	case f.reverse:
		t.Mode = diag.Reverse
	case f.bidir:
		t.Mode = diag.Bidir
	}
	t.BitRate = f.bitRate
	if f.bytes > 0 {
		t.Count = uint64(divideUp(f.bytes, int64(size)*int64(client.flows)))
	}
	return t
}

func (s *session) stream(ctx context.Context, f streamFlags, size int) error {
	t := f.test(s.flags, size)
	o := diag.StreamOptions{Test: t, Duration: f.time, Interval: f.interval}
	if f.interval > 0 {
		o.OnInterval = func(span diag.Span) { s.printInterval(t, span) }
	}
	s.heading("%s", s.describeStream(t))
	whole, err := s.Stream(ctx, o)
	if whole.To == 0 { // it never began
		if ctx.Err() != nil && s.sum.Received > 0 {
			return nil
		}
		return err
	}
	result := s.newSpanJSON(t, whole)
	s.sum.add(result.countsJSON)
	s.sum.rateJSON, s.sum.limitJSON, s.sum.loadJSON = result.rateJSON, result.limitJSON, result.loadJSON
	s.out.event("stream", result)
	s.printStream(t, whole, result)
	return err
}
