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

func latCommand(out *printer) *cobra.Command {
	c := &client{out: out}
	var o diag.PingOptions
	cmd := c.command("sizes in bytes, such as 64,1k,64k; one gives a histogram (default 64 to 1MiB)",
		func(ctx context.Context) error { return c.lat(ctx, o, c.sizesOr(latSizes...)) })
	cmd.Use, cmd.Short = "lat HOST[:PORT]", "Measure the round trip for each size"
	cmd.Example = "  rxdping lat 192.0.2.1\n  rxdping lat -s 8 --op read -c 1e5 192.0.2.1"
	cmd.Flags().VarP(countValue(&o.Count, 1, maxCount), "count", "c", "stop each size after N round trips")
	cmd.Flags().VarP(durationValue(&o.Duration, time.Millisecond), "time", "t", "stop each size after this long (default 500ms, without -c)")
	return cmd
}

type latencyJSON struct {
	Size int `json:"size"`
	diag.Pings
	Histogram []diag.Bucket `json:"histogram,omitempty"`
}

func (c *client) lat(ctx context.Context, o diag.PingOptions, sizes []int) (err error) {
	out := c.out
	c.heading("%ss, one at a time; times are full round trips", c.noun())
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
			if ctx.Err() != nil && i > 0 {
				err = nil // interrupted between two sizes
			}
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
	out.sum.Add(total)
	out.sum.Limit = &diag.Limit{By: diag.LimitRoundTrip}
	if total.Sent > 0 {
		out.printCounts(total, c.test.Verify)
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
