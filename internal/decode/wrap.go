package decode

import (
	"regexp"
	"strings"
	"unicode/utf8"
)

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
