package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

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

type pingFlags struct {
	count              uint64
	interval, deadline time.Duration
	quiet, flood       bool
}

func pingCommand(out *printer) *cobra.Command {
	var client clientFlags
	var hosts hostsFlags
	f := pingFlags{interval: time.Second}
	cmd := &cobra.Command{
		Use:   "ping HOST[:PORT]...",
		Short: `Ping a host, or several; the same as "rxdping HOST..."`,
		Args: func(cmd *cobra.Command, args []string) error {
			if hosts.file != "" {
				return nil
			}
			return takes(1, math.MaxInt, "one host or more, such as 192.0.2.1 or [::1]:7471")(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := client.check(); err != nil {
				return err
			}
			if len(client.sizes) > 1 {
				return errors.New(`-s/--size: a ping has one size, such as 1400; "rxdping lat" takes a list`)
			}
			if err := client.checkNotMistyped(cmd, args); err != nil {
				return err
			}
			several, size := len(args) > 1 || hosts.file != "", client.sizesOr(smallSize)[0]
			f.fillDefaults(cmd.Flags(), several)
			if !several {
				return client.run(cmd.Context(), out, args[0], func(ctx context.Context, s *session) error { return s.ping(ctx, f, size) })
			}
			list, err := hosts.list(cmd, args)
			if err != nil {
				return err
			}
			return client.pingHosts(cmd.Context(), out, list, f.options(&client, size))
		},
	}
	client.registerAll(cmd.Flags(), out, "bytes in each ping (default 64)")
	hosts.register(cmd.Flags())
	flags := cmd.Flags()
	flags.VarP(countValue(&f.count, 1, maxCount), "count", "c", "stop after N pings (default 5 for several hosts); with -w, after N replies")
	flags.VarP(durationValue(&f.interval, 0), "interval", "i", "the time between pings; 0 sends on each reply")
	flags.VarP(durationValue(&f.deadline, 0), "deadline", "w", "stop after this long; until then, wait for a server that is not there")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "print only the summary")
	flags.BoolVarP(&f.flood, "flood", "f", false, "send as fast as replies come, and show a dot for each that has not")
	return cmd
}

// fillDefaults sets the defaults that depend on other flags, or on there being several hosts.
func (f *pingFlags) fillDefaults(flags *pflag.FlagSet, severalHosts bool) {
	if severalHosts && f.count == 0 && f.deadline == 0 {
		f.count = hostsCount
	}
	switch {
	case flags.Changed("interval"):
	case f.flood:
		f.interval = 0
	case severalHosts:
		f.interval = hostsInterval
	}
}

func (f pingFlags) options(client *clientFlags, size int) diag.PingOptions {
	return diag.PingOptions{
		Test:  client.test(diag.RoundTrip, size, diag.WindowFor(size, pingWindow, pingBytes)),
		Count: f.count, Interval: cmp.Or(f.interval, floodInterval), Flood: f.interval == 0, Deadline: f.deadline, Persist: true,
	}
}

type replyJSON struct {
	Seq         uint64  `json:"seq"`
	Size        int     `json:"size"`
	RTT         float64 `json:"rtt_us"`
	Retransmits uint64  `json:"retransmits"`
	Corrupt     uint64  `json:"corrupt"`
}

type lostJSON struct {
	Seq   uint64 `json:"seq"`
	Error string `json:"error"`
}

func (s *session) ping(ctx context.Context, f pingFlags, size int) error {
	out, o := s.out, f.options(s.flags, size)
	dots := f.flood && !f.quiet && out.terminal && !out.json
	switch {
	case dots:
		o.OnSend = func() { out.printf(".") }
		o.OnReply = func(r diag.Reply) {
			if r.Err == nil {
				out.printf("\b \b")
			}
		}
	case !f.quiet && !f.flood:
		o.OnReply = s.replyPrinter(size)
	}

	s.heading("%ss of %s; times are full round trips", s.flags.noun(), sizeText(size))
	pings, err := s.Ping(ctx, o)
	counts := countsJSON{pings.Sent, pings.Received, pings.Corrupt}
	s.sum.add(counts)
	s.sum.rttJSON, s.sum.limitJSON = newRTTJSON(pings), &limitJSON{Limit: diag.LimitRoundTrip}
	if pings.Sent > 0 {
		out.printf("\n")
		out.printCounts(counts, s.flags.verify)
	}
	if t := pings.RTT; pings.Received > 0 {
		d := decode.Duration
		out.field("round trip", "min %s, mean %s, p50 %s, p99 %s, max %s", d(t.Min), d(t.Mean()), d(t.Percentile(50)), d(t.Percentile(99)), d(t.Max))
	}
	return err
}

func (s *session) replyPrinter(size int) func(diag.Reply) {
	out, counted := s.out, s.Report().Client.Retransmits
	return func(r diag.Reply) {
		if r.Err != nil {
			out.printf("%s", decode.WrapText("", 2, out.paint(red, fmt.Sprintf("seq=%d lost: %s", r.Seq, errorText(r.Err)))))
			out.event("lost", lostJSON{r.Seq, errorText(r.Err)})
			return
		}
		reply, notes := replyJSON{Seq: r.Seq, Size: size, RTT: micros(r.RTT), Retransmits: s.Report().Client.Retransmits - counted}, ""
		counted += reply.Retransmits
		if reply.Retransmits > 0 {
			notes += out.paint(yellow, fmt.Sprint(" resends=", reply.Retransmits))
		}
		if r.Corrupt {
			reply.Corrupt = 1
			notes += out.paint(red, " corrupt")
		}
		out.printf("%d bytes from %v: seq=%d time=%s%s\n", size, s.server, r.Seq, decode.Duration(r.RTT), notes)
		out.event("reply", reply)
	}
}
