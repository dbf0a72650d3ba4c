package main

import (
	"regexp"
	"strings"
	"unicode/utf8"
)

// lineWidth is what tables and wrapped text fit in.
const lineWidth = 80

var styleCode = regexp.MustCompile("\x1b\\[[0-9]+m")

// visibleWidth returns the columns that text takes on a terminal.
func visibleWidth(text string) int {
	return utf8.RuneCountInString(styleCode.ReplaceAllString(text, ""))
}

// wrap breaks text at spaces to fit in lineWidth. It starts the first line with
// prefix, and indents the others by hang. A word that is too long stays whole.
func wrap(prefix, text string, hang int) string {
	var b strings.Builder
	b.WriteString(prefix)
	column := visibleWidth(prefix)
	for i, word := range strings.Split(text, " ") {
		width := visibleWidth(word)
		switch {
		case i == 0:
		case column+1+width > lineWidth:
			b.WriteString("\n" + strings.Repeat(" ", hang))
			column = hang
		default:
			b.WriteByte(' ')
			column++
		}
		b.WriteString(word)
		column += width
	}
	return b.String()
}

// shorten cuts the middle out of a name that is longer than width, since hosts
// tend to differ at either end.
func shorten(name string, width int) string {
	runes := []rune(name)
	if len(runes) <= width {
		return name
	}
	head := width / 2
	return string(runes[:head]) + "~" + string(runes[len(runes)-(width-head-1):])
}
