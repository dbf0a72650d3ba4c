package decode

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// Count returns n and a noun, in the plural unless n is 1.
func Count(n uint64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Remarks are sentences, or parts of one, about what was counted.
type Remarks []string

// Add adds one unless n is zero. The format has a %s for n and the noun.
func (r *Remarks) Add(n uint64, noun, format string) {
	if n > 0 {
		*r = append(*r, fmt.Sprintf(format, Count(n, noun)))
	}
}

// Duration returns d to three figures, with its unit.
func Duration(d time.Duration) string {
	if d.Abs() >= time.Second {
		return threeFigures(d.Seconds()) + " s"
	}
	return scaled(float64(d)/1e3, "µs", "ms", "s")
}

// Bytes returns a size to three figures, in decimal units.
func Bytes(n uint64) string { return scaled(float64(n), "B", "kB", "MB", "GB", "TB") }

// Rate returns a number of bits a second to three figures.
func Rate(bits float64) string { return scaled(bits, "bit/s", "kbit/s", "Mbit/s", "Gbit/s") }

func scaled(v float64, units ...string) string {
	for v >= 999.5 && len(units) > 1 {
		v, units = v/1000, units[1:]
	}
	return threeFigures(v) + " " + units[0]
}

func threeFigures(v float64) string {
	if v >= 999.5 {
		return strconv.FormatFloat(v, 'f', 0, 64)
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}

// Columns is the width that tables and wrapped text keep within.
const Columns = 80

var styleCode = regexp.MustCompile("\x1b\\[[0-9]+m")

// VisibleWidth returns the columns that text takes on a terminal.
func VisibleWidth(text string) int {
	return utf8.RuneCountInString(styleCode.ReplaceAllString(text, ""))
}

// Wrap returns label and then the pieces, with a space between each two, on as
// many lines as they need. Later lines are indented, and every line has its end.
func Wrap(label string, indent int, pieces ...string) string {
	var b strings.Builder
	b.WriteString(label)
	column := VisibleWidth(label)
	for i, piece := range pieces {
		width := VisibleWidth(piece)
		switch {
		case i == 0:
		case column+1+width > Columns:
			b.WriteString("\n" + strings.Repeat(" ", indent))
			column = indent
		default:
			b.WriteByte(' ')
			column++
		}
		b.WriteString(piece)
		column += width
	}
	b.WriteByte('\n')
	return b.String()
}

// WrapText is like Wrap, for the words of a text. It keeps a time with its unit.
func WrapText(label string, indent int, text string) string {
	var words []string
	for word := range strings.FieldsSeq(text) {
		if unit := strings.TrimRight(word, ".,:;)"); len(words) > 0 && (unit == "s" || unit == "ms" || unit == "µs") {
			words[len(words)-1] += " " + word
		} else {
			words = append(words, word)
		}
	}
	return Wrap(label, indent, words...)
}
