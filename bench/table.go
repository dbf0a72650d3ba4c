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
	start := 0
	for i, c := range res.Cases {
		if i+1 == len(res.Cases) || res.Cases[i+1].Group != c.Group {
			fmt.Fprintf(b, "\n### %s\n\n", asCell(c.Group))
			writeTable(b, res.Cases[start:i+1])
			start = i + 1
		}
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
			row := []string{title, r.headline()}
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

// beside returns a peer's figure, with ours as a multiple of it.
func (r contenderResult) beside(peer contenderResult) string {
	if ratio, ok := r.ratio(peer, ""); ok {
		return fmt.Sprintf("%s (%sx)", peer.headline(), rounded(ratio, 2))
	}
	return peer.headline()
}
