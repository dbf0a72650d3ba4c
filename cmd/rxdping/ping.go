package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

const (
	smallSize = 64
	// floodInterval is ping's: a flood sends at least a hundred a second.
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
	f := pingFlags{interval: time.Second}
	var cmd *cobra.Command
	check := func() error {
		if f.flood && !cmd.Flags().Changed("interval") {
			f.interval = 0
		}
		if len(client.sizes) > 1 {
			return errors.New(`-s/--size: a ping has one size, such as 1400; "rxdping lat" takes a list`)
		}
		return nil
	}
	cmd = client.command(out, "bytes in each ping (default 64)", check, func(ctx context.Context, s *session) error {
		return s.ping(ctx, f, client.sizesOr(smallSize)[0])
	})
	cmd.Use, cmd.Short = "ping HOST[:PORT]", `Print a line per reply; the same as "rxdping HOST"`
	flags := cmd.Flags()
	flags.VarP(countValue(&f.count, 1, maxCount), "count", "c", "stop after N pings; with -w, after N replies")
	flags.VarP(durationValue(&f.interval, 0), "interval", "i", "the time between pings; 0 sends on each reply")
	flags.VarP(durationValue(&f.deadline, 0), "deadline", "w", "stop after this long; until then, wait for a server that is not there")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "print only the summary")
	flags.BoolVarP(&f.flood, "flood", "f", false, "send as fast as replies come, and show a dot for each that has not")
	return cmd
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
	out := s.out
	o := diag.PingOptions{
		Test:  s.flags.test(diag.RoundTrip, size, diag.WindowFor(size, pingWindow, pingBytes)),
		Count: f.count, Interval: f.interval, Flood: f.interval == 0, Deadline: f.deadline, Persist: true,
	}
	if o.Interval == 0 {
		o.Interval = floodInterval
	}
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
			out.printf("%s\n", out.paint(red, fmt.Sprintf("seq=%d lost: %s", r.Seq, errorText(r.Err))))
			out.event("lost", lostJSON{r.Seq, errorText(r.Err)})
			return
		}
		reply, notes := replyJSON{Seq: r.Seq, Size: size, RTT: micros(r.RTT), Retransmits: s.Report().Client.Retransmits - counted}, ""
		if counted += reply.Retransmits; reply.Retransmits > 0 {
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
