package main

import (
	"bufio"
	"fmt"
	"io"
	"slices"
	"strings"
)

// writeMarkdown writes a table for each group of cases.
func writeMarkdown(w io.Writer, res *results) error {
	b := bufio.NewWriter(w)
	fmt.Fprintf(b, "Measured on %s, in `bench/` with:\n\n", asCell(res.Machine))
	for _, command := range res.Commands {
		fmt.Fprintf(b, "    %s\n", strings.ReplaceAll(command, "\n", " "))
	}
	for rest := res.Cases; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].Group == rest[0].Group {
			n++
		}
		fmt.Fprintf(b, "\n### %s\n\n", asCell(rest[0].Group))
		writeTable(b, rest[:n])
		rest = rest[n:]
	}
	return b.Flush()
}

var asCell = strings.NewReplacer("|", `\|`, "<", "&lt;", "\n", " ").Replace

// writeTable gives each of our contenders a row, and each peer a column.
func writeTable(w io.Writer, cases []caseResult) {
	var peers []string
	for _, c := range cases {
		for _, r := range c.Contenders {
			if !r.Ours && !slices.Contains(peers, r.Name) {
				peers = append(peers, r.Name)
			}
		}
	}
	writeRow(w, append([]string{"Case", "udpfab"}, peers...))
	fmt.Fprintln(w, strings.Repeat("|---", 2+len(peers))+"|")
	for _, c := range cases {
		ours := slices.DeleteFunc(slices.Clone(c.Contenders), func(r contenderResult) bool { return !r.Ours })
		for _, r := range ours {
			title := fmt.Sprintf("%s (%s)", c.Title, c.Name)
			if len(ours) > 1 {
				title = fmt.Sprintf("%s (%s, %s)", c.Title, c.Name, r.Name)
			}
			row := []string{title, r.withUnit() + qualifiers[r.Metric]}
			for _, name := range peers {
				row = append(row, r.beside(c.contender(name)))
			}
			writeRow(w, row)
		}
	}
}

func writeRow(w io.Writer, cells []string) {
	for _, cell := range cells {
		fmt.Fprintf(w, "| %s ", asCell(cell))
	}
	fmt.Fprintln(w, "|")
}

// qualifiers say what a time is. They stand in our column only, and hold for the row.
var qualifiers = map[string]string{p50: " p50", p99: " p99", mean: " mean", stall: " stall"}

// beside returns a peer's figure, with ours as a multiple of it.
func (r contenderResult) beside(peer contenderResult) string {
	if ratio, ok := r.ratio(peer, ""); ok {
		return fmt.Sprintf("%s (%sx)", peer.withUnit(), rounded(ratio, 2))
	}
	return peer.withUnit()
}

// withUnit returns the contender's median in a unit that suits its size, or nothing if it has none.
func (r contenderResult) withUnit() string {
	v, ok := r.Median[r.Metric]
	isTime := r.Metric == p50 || r.Metric == p99 || r.Metric == mean
	switch {
	case !ok:
		return ""
	case isTime && v >= 1000:
		return number(v/1000) + " ms"
	case isTime:
		return number(v) + " µs"
	case r.Metric == stall:
		return number(v) + " ms"
	case r.Metric == gbps && v < 1:
		return number(v*1000) + " Mbit/s"
	case r.Metric == opsPerSecond && v >= 1e4 && v < 1e6:
		return number(v/1000) + " k/s"
	case r.Metric == opsPerSecond:
		return number(v) + "/s"
	}
	return number(v) + " " + labels[r.Metric]
}
