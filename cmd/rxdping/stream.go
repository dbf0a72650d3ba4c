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
	// The default window covers 16 MiB: 1 Gbit/s at over 100 ms.
	streamWindow, streamBytes = 1024, 16 << 20
	// Datagrams have no flow control, so theirs is about a small socket buffer.
	datagramBytes = 256 << 10
	// verifyBytes bounds any window that needs a buffer for each operation.
	verifyBytes = 256 << 20
)

type streamFlags struct {
	time, interval time.Duration
	window         int
	reverse, bidir bool
}

func bwCommand(out *printer) *cobra.Command {
	cmd := streamCommand(out, largeSize)
	cmd.Use, cmd.Short = "bw HOST[:PORT]", "Measure goodput"
	cmd.Example = "  rxdping bw 192.0.2.1\n  rxdping bw -t 30 --bidir --verify 192.0.2.1"
	return cmd
}

func rateCommand(out *printer) *cobra.Command {
	cmd := streamCommand(out, smallSize)
	cmd.Use, cmd.Short = "rate HOST[:PORT]", "Measure small messages per second"
	cmd.Example = "  rxdping rate 192.0.2.1\n  rxdping rate --op atomic 192.0.2.1"
	return cmd
}

func streamCommand(out *printer, size int) *cobra.Command {
	var client clientFlags
	f := streamFlags{time: 5 * time.Second, interval: time.Second}
	check := func() error {
		switch {
		case f.reverse && f.bidir:
			return errors.New("--reverse and --bidir do not go together")
		case client.dgram && (f.reverse || f.bidir):
			return errors.New("--dgram goes with neither --reverse nor --bidir: a server streams only to a client that has proved its address")
		}
		return nil
	}
	cmd := client.command(out, fmt.Sprintf("bytes in each operation; a list runs each in turn (default %s)", sizeText(size)), check,
		func(ctx context.Context, s *session) error {
			for i, size := range client.sizesOr(size) {
				if i > 0 {
					out.printf("\n")
				}
				if err := s.stream(ctx, f, size); err != nil || ctx.Err() != nil {
					return err
				}
			}
			return nil
		})
	flags := cmd.Flags()
	flags.VarP(durationValue(&f.time, time.Millisecond), "time", "t", "how long to send")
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

func (s *session) streamTest(f streamFlags, size int) (t diag.Test, direction string) {
	t = s.flags.test(diag.Forward, size, cmp.Or(f.window, diag.WindowFor(size, streamWindow, streamBytes)))
	switch {
	case s.flags.dgram:
		t.Window = cmp.Or(f.window, diag.WindowFor(size, streamWindow/4, datagramBytes))
	case t.Verify:
		t.Window = diag.WindowFor(size, t.Window, verifyBytes)
	}
	switch direction = "from the client"; {
	case f.reverse:
		t.Mode, direction = diag.Reverse, "from the server"
	case f.bidir:
		t.Mode, direction = diag.Bidir, "from both ends"
	}
	return t, direction
}

// A spanJSON is an interval, or a whole stream.
type spanJSON struct {
	Size   int       `json:"size"`
	Mode   diag.Mode `json:"mode"`
	Window int       `json:"window"`
	From   float64   `json:"from_s"`
	To     float64   `json:"to_s"`
	countsJSON
	*rateJSON
	*limitJSON
	*troubleJSON
}

func newSpanJSON(t diag.Test, s diag.Span) spanJSON {
	return spanJSON{
		t.Size, t.Mode, t.Window, seconds(s.From), seconds(s.To),
		countsJSON{s.Out.Sent + s.In.Sent, s.Out.Received + s.In.Received, s.Corrupt},
		newRateJSON(t, s), newLimitJSON(s.Counters, s.To-s.From), newTroubleJSON(s.Counters),
	}
}

func (s *session) stream(ctx context.Context, f streamFlags, size int) error {
	out := s.out
	t, direction := s.streamTest(f, size)
	o := diag.StreamOptions{Test: t, Duration: f.time, Interval: f.interval}
	if f.interval > 0 {
		o.OnInterval = func(span diag.Span) { s.printInterval(t, span) }
	}
	s.heading("%ss of %s %s, up to %d in flight", s.flags.noun(), sizeText(size), direction, t.Window)
	whole, err := s.Stream(ctx, o)
	if whole.To == 0 { // it never began
		if ctx.Err() != nil && s.sum.Received > 0 {
			return nil
		}
		return err
	}
	result := newSpanJSON(t, whole)
	if t.Mode == diag.Bidir { // the counters are those of two senders
		result.limitJSON = newLimitJSON(whole.Counters, 2*whole.To)
	}
	s.sum.add(result.countsJSON)
	s.sum.rateJSON, s.sum.limitJSON = result.rateJSON, result.limitJSON
	out.event("stream", result)

	out.printf("\n")
	out.printCounts(result.countsJSON, t.Verify)
	each := ""
	if t.Mode == diag.Bidir {
		each = fmt.Sprintf(" (%s from the client, %s from the server)", decode.Rate(*result.Forward*1e9), decode.Rate(*result.Reverse*1e9))
	}
	out.field("goodput", "%s%s: %s in %s", out.paint(bold, decode.Rate(result.Gbit*1e9)), each, decode.Bytes(result.Bytes), decode.Duration(whole.To))
	out.field("rate", "%s %ss/s", out.paint(bold, figure(result.Messages)), s.flags.noun())
	return err
}

func (s *session) printInterval(t diag.Test, span diag.Span) {
	out, row := s.out, newSpanJSON(t, span)
	if span.From == 0 {
		out.printf("%15s%10s%12s%s  limited by\n", "seconds", "Gbit/s", "ops/s", troubleHeading)
	}
	// Until the end, only the client's own limit is known. A read's data comes the other way.
	limit := string(row.Limit)
	if t.Mode != diag.Bidir && (t.Mode == diag.Reverse) != (t.Op == diag.Read) {
		row.limitJSON, limit = nil, "-"
	}
	out.printf("%15s%10s%12s%s  %s\n", fmt.Sprintf("%.2f-%.2f", row.From, row.To),
		figure(row.Gbit), figure(row.Messages), out.troubleColumns(span.Counters), limit)
	out.event("interval", row)
}
