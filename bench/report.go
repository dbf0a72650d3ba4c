package main

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

func describeMachine() string {
	model := runtime.GOARCH
	cpus, _ := os.ReadFile("/proc/cpuinfo") // the architecture will do without it
	if match := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpus); match != nil {
		model = string(match[1])
	}
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	version, _, _ := strings.Cut(strings.TrimSpace(string(release)), "-")
	return fmt.Sprintf("%d cores, %s, %s %s, %s", runtime.NumCPU(), model, runtime.GOOS, version, runtime.Version())
}

// number gives three significant digits, without an exponent.
func number(v float64) string {
	if v >= 1e6 {
		return number(v/1e6) + " M"
	}
	v, _ = strconv.ParseFloat(fmt.Sprintf("%.3g", v), 64)
	return strconv.FormatFloat(v, 'f', -1, 64)
}

// notes are what helps to explain a contender's figure.
var notes = []struct{ metric, format string }{
	{p50, "p50 %s"}, {p99, "p99 %s"}, {trips, "%s trips"}, {gbps, "%s Gbit/s"}, {otherGbps, "other flow %s Gbit/s"},
	{jain, "Jain %s"}, {peers, "%s peers"}, {cpuPerOp, "%s CPU µs each"}, {cpuPerGB, "%s CPU s/GB"},
	{packetsPerOp, "%s packets each"}, {resent, "resent %s%%"},
}

// row returns a contender's name, its median, the first contender's as a multiple
// of that, the range of its rounds, and its notes.
func (c caseResult) row(r contenderResult) []string {
	values := valuesOf(r.Metric, r.Rounds)
	switch {
	case r.Error != "":
		return []string{r.Name, "failed", "", "", r.Error}
	case r.Skipped != "":
		return []string{r.Name, "skipped", "", "", r.Skipped}
	case len(values) == 0:
		return []string{r.Name, "nothing completed", "", "", ""}
	}
	var times string
	if ratio, ok := c.Contenders[0].ratio(r, ""); ok && c.Contenders[0].Error == "" {
		times = number(ratio) + "x"
	}
	var said []string
	for _, n := range notes {
		if v := r.Median[n.metric]; v > 0 && n.metric != r.Metric {
			said = append(said, fmt.Sprintf(n.format, number(v)))
		}
	}
	spread := number(slices.Min(values)) + " to " + number(slices.Max(values))
	return []string{r.Name, number(median(values)) + " " + labels[r.Metric], times, spread, strings.Join(said, ", ")}
}

func (v verdict) measured() string {
	switch {
	case v.Outcome == notMeasured:
		return "-"
	case v.Ratio:
		return number(v.Measured) + "x"
	}
	return number(v.Measured)
}

var asText = strings.NewReplacer("|", `\|`, "<", "&lt;", "\n", " ", "\t", " ").Replace

// printCase prints Markdown whose columns line up, so that it serves a terminal too.
func printCase(w io.Writer, c caseResult) {
	tw := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	defer tw.Flush()
	fmt.Fprintf(tw, "\n### %s\n\n", asText(c.Name+": "+c.Title))
	fmt.Fprintln(tw, "| Contender\t| Median\t| First/this\t| Rounds\t| Notes\n| ---\t| ---\t| ---\t| ---\t| ---")
	for _, r := range c.Contenders {
		row := c.row(r)
		for i := range row {
			row[i] = "| " + asText(row[i])
		}
		fmt.Fprintln(tw, strings.Join(row, "\t"))
	}
	fmt.Fprintln(tw)
	for _, v := range c.Targets {
		fmt.Fprintf(tw, "- %s\t %s\t %s\n", asText(v.Target), v.measured(), asText(v.Outcome))
	}
}
