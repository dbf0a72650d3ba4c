package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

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

type latFlags struct {
	count uint64
	time  time.Duration
}

func latCommand(out *printer) *cobra.Command {
	var client clientFlags
	var f latFlags
	cmd := client.command(out, "sizes in bytes, such as 64,1k,64k; one gives a histogram (default 64 to 1MiB)",
		func(ctx context.Context, s *session) error { return s.lat(ctx, f, client.sizesOr(latSizes...)) })
	cmd.Use, cmd.Short = "lat HOST[:PORT]", "Measure the round trip for each size"
	cmd.Example = "  rxdping lat 192.0.2.1\n  rxdping lat -s 8 --op read -c 1e5 192.0.2.1"
	cmd.Flags().VarP(countValue(&f.count, 1, maxCount), "count", "c", "stop each size after N round trips")
	cmd.Flags().VarP(durationValue(&f.time, time.Millisecond), "time", "t", "stop each size after this long (default 500ms, without -c)")
	return cmd
}

type latencyJSON struct {
	Size int `json:"size"`
	countsJSON
	*rttJSON
	diag.Trouble
	Histogram []diag.Bucket `json:"histogram,omitempty"`
}

func (s *session) lat(ctx context.Context, f latFlags, sizes []int) (err error) {
	out := s.out
	s.heading("%ss, one at a time; times are full round trips", s.flags.noun())
	s.sum.limitJSON = &limitJSON{Limit: diag.LimitRoundTrip}
	if f.count == 0 {
		f.time = cmp.Or(f.time, latTime)
	}
	var total countsJSON
	for i, size := range sizes {
		var pings diag.Pings
		pings, err = s.Ping(ctx, diag.PingOptions{
			Test:  s.flags.test(diag.RoundTrip, size, diag.WindowFor(size, latWindow, latBytes)),
			Count: f.count, Duration: f.time, Warmup: latWarmup, Flood: true, Interval: diag.Forever,
		})
		row := latencyJSON{Size: size, countsJSON: countsJSON{pings.Sent, pings.Received, pings.Corrupt}}
		total.add(row.countsJSON)
		if pings.Received == 0 {
			if ctx.Err() != nil && i > 0 {
				err = nil // interrupted between two sizes
			}
			break
		}
		row.rttJSON, row.Trouble = newRTTJSON(pings), pings.Counters.Trouble
		if s.sum.rttJSON == nil {
			s.sum.rttJSON = row.rttJSON
		}
		if i == 0 {
			out.printf(latColumns, "size", "trips", "min µs", "p50 µs", "p99 µs", "p99.9 µs", "max µs", troubleHeading)
		}
		out.printf(latColumns, sizeText(size), fmt.Sprint(row.Received),
			figure(row.Min), figure(row.P50), figure(row.P99), figure(row.P999), figure(row.Max), out.troubleColumns(pings.Counters))
		if len(sizes) == 1 {
			row.Histogram = pings.RTT.Buckets(histogramRows)
			out.printHistogram(row.Histogram)
		}
		out.event("latency", row)
		if err != nil || ctx.Err() != nil {
			break
		}
	}
	s.sum.add(total)
	if total.Sent > 0 {
		out.printf("\n")
		out.printCounts(total, s.flags.verify)
	}
	return err
}

func (p *printer) printHistogram(buckets []diag.Bucket) {
	var most int64
	for _, b := range buckets {
		most = max(most, b.Count)
	}
	p.printf("\n%9s%9s\n", "up to µs", "trips")
	for _, b := range buckets {
		line := fmt.Sprintf("%9s%9d", figure(b.UpTo), b.Count)
		if b.Count > 0 { // rounded up, so that the tail shows
			line += "  " + p.paint(cyan, strings.Repeat("#", int((b.Count*histogramWidth+most-1)/most)))
		}
		p.printf("%s\n", line)
	}
}
