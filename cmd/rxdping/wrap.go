package main

import (
	"strings"

	"github.com/udpfab/udpfab/internal/decode"
)

// wrap breaks text at spaces to fit in decode.Columns. It starts the first line with
// prefix, and indents the others by hang. A word that is too long stays whole.
func wrap(prefix, text string, hang int) string {
	return strings.TrimSuffix(decode.Wrap(prefix, hang, strings.Split(text, " ")...), "\n")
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
