package main

import (
	"fmt"
	"io"
	"maps"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

func describeMachine() string {
	model := runtime.GOARCH
	cpus, _ := os.ReadFile("/proc/cpuinfo") // the architecture will do without it
	for line := range strings.Lines(string(cpus)) {
		if name, value, _ := strings.Cut(line, ":"); strings.HasPrefix(name, "model name") {
			model = strings.TrimSpace(value)
		}
	}
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	version, _, _ := strings.Cut(strings.TrimSpace(string(release)), "-")
	return fmt.Sprintf("%d cores, %s, %s %s, %s", runtime.NumCPU(), model, runtime.GOOS, version, runtime.Version())
}

func listCases(w io.Writer, cases []benchCase, opts options) {
	tw := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	defer tw.Flush()
	fmt.Fprintln(tw, "GROUP\tCASE\tTAKES ABOUT\tCONTENDERS")
	for _, c := range cases {
		var names []string
		for _, k := range opts.chosen(c) {
			names = append(names, k.name)
		}
		takes := c.duration(opts) * 4 / 3 * time.Duration(c.rounds(opts)*len(names))
		fmt.Fprintf(tw, "%s\t%s\t%v\t%s\n", c.group, c.name, takes.Round(time.Second), strings.Join(names, " "))
	}
}

// number gives three significant digits, without an exponent.
func number(v float64) string {
	if v >= 1e6 {
		return number(v/1e6) + " M"
	}
	return rounded(v, 3)
}

func rounded(v float64, digits int) string {
	v, _ = strconv.ParseFloat(strconv.FormatFloat(v, 'e', digits-1, 64), 64)
	return strconv.FormatFloat(v, 'f', -1, 64)
}

// headline returns the contender's median with its unit, or nothing if it is not in the case.
func (r contenderResult) headline() string {
	values := valuesOf(r.Metric, r.Rounds)
	switch {
	case r.Name == "":
		return ""
	case r.Error != "":
		return "failed"
	case r.Skipped != "":
		return "skipped"
	case len(values) == 0:
		return "nothing completed"
	}
	return number(median(values)) + " " + labels[r.Metric]
}

// notes returns what helps to explain the headline.
func (r contenderResult) notes() string {
	if r.Error != "" || r.Skipped != "" {
		return r.Error + r.Skipped
	}
	var notes []string
	note := func(metric, format string) {
		if v, ok := r.Median[metric]; ok && metric != r.Metric {
			notes = append(notes, fmt.Sprintf(format, number(v)))
		}
	}
	note(p50, "p50 %s")
	note(p99, "p99 %s")
	if r.Metric == p99 {
		note(trips, "%s trips")
		note(gbps, "%s Gbit/s")
	}
	note(otherGbps, "other flow %s Gbit/s")
	note(jain, "Jain %s")
	note(peers, "%s peers")
	if cpu, ok := r.Median["client_cpu_percent"]; ok {
		notes = append(notes, fmt.Sprintf("CPU %.0f%%+%.0f%%", cpu, r.Median["server_cpu_percent"]))
	}
	if r.Metric == gbps {
		note(cpuPerGB, "%s CPU s/GB")
	} else {
		note(cpuPerOp, "%s CPU µs each")
		note(packetsPerOp, "%s packets each")
	}
	if r.Median[stolen] > maxStolen {
		note(stolen, "stolen %s%%")
	}
	note(resent, "resent %s%%")
	note(needless, "needless %s%%")
	for _, name := range slices.Sorted(maps.Keys(r.Median)) {
		if limit, ok := strings.CutPrefix(name, limitedBy); ok && r.Median[name] >= 1 {
			note(name, "limited by "+limit+" %s%%")
		}
		if reason, ok := strings.CutPrefix(name, droppedAs); ok && r.Median[name] > 0 {
			note(name, "dropped %s "+reason)
		}
	}
	return strings.Join(notes, ", ")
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

func printCase(w io.Writer, c caseResult) {
	fmt.Fprintf(w, "\n%s: %s\n", c.Name, c.Title)
	tw := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, r := range c.Contenders {
		spread := ""
		if values := valuesOf(r.Metric, r.Rounds); len(values) > 1 && r.Error == "" {
			spread = number(values[0]) + " to " + number(values[len(values)-1])
		}
		fmt.Fprintf(tw, "  %s\t%s\t%s\t%s\n", r.Name, r.headline(), spread, r.notes())
	}
	tw.Flush()
	for _, v := range c.Targets {
		fmt.Fprintf(tw, "  > %s\t%s\t%s\n", v.Target, v.measured(), v.Outcome)
	}
	tw.Flush()
}
