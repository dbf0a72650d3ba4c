// Package baseline holds the project to its promises. A baseline is a text file
// with a sorted line for each thing that users may rely on.
package baseline

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

// Write makes lines the baseline at path.
func Write(path string, lines []string) error {
	return os.WriteFile(path, []byte(strings.Join(sorted(lines), "\n")+"\n"), 0o666)
}

// Check fails unless lines are the baseline at path. An addition fails too, or
// nothing would guard it later. The error advises running the command rewrite.
func Check(path string, lines []string, rewrite string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	promised := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	gone, added := missing("-", promised, lines), missing("+", lines, promised)
	switch {
	case gone != "":
		return fmt.Errorf("incompatible with %s, which promises the lines marked \"-\":%s%s", path, gone, added)
	case added != "":
		return fmt.Errorf("new since %s; run %q to promise these for good:%s", path, rewrite, added)
	}
	return nil
}

// missing lists, behind a mark, the lines that others lacks.
func missing(mark string, lines, others []string) string {
	var list strings.Builder
	for _, line := range sorted(lines) {
		if !slices.Contains(others, line) {
			fmt.Fprintf(&list, "\n%s %s", mark, line)
		}
	}
	return list.String()
}

func sorted(lines []string) []string { return slices.Compact(slices.Sorted(slices.Values(lines))) }
