package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"runtime"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

// A printer writes results as text or as JSON. Commands offer it both, and it
// prints the one that was asked for.
type printer struct {
	stdout, stderr   io.Writer
	json             bool
	terminal, colour bool
	summarized       bool
	err              error // the first from stdout
}

func newPrinter(stdout, stderr io.Writer) *printer {
	p := &printer{stdout: stdout, stderr: stderr}
	if f, ok := stdout.(*os.File); ok {
		p.terminal = term.IsTerminal(int(f.Fd()))
	}
	// Windows' old console would show the escapes; its Terminal sets WT_SESSION.
	capable := os.Getenv("TERM") != "dumb" && (runtime.GOOS != "windows" || os.Getenv("WT_SESSION") != "")
	p.colour = p.terminal && capable && os.Getenv("NO_COLOR") == ""
	return p
}

func (p *printer) register(flags *pflag.FlagSet) {
	flags.BoolVar(&p.json, "json", false, "print a JSON object per line")
}

func (p *printer) write(b []byte) {
	if _, err := p.stdout.Write(b); err != nil {
		p.err = cmp.Or(p.err, err)
	}
}

func (p *printer) printf(format string, args ...any) {
	if !p.json {
		p.write(fmt.Appendf(nil, format, args...))
	}
}

// field prints a line of a summary.
func (p *printer) field(name, format string, args ...any) {
	p.printf("%-14s%s\n", name, fmt.Sprintf(format, args...))
}

func (p *printer) warnf(format string, args ...any) {
	fmt.Fprintln(p.stderr, "rxdping: warning:", diag.Printable(fmt.Sprintf(format, args...)))
}

// event prints the fields of a struct as one JSON object, after its type.
func (p *printer) event(kind string, fields any) {
	if !p.json {
		return
	}
	b, err := json.Marshal(fields)
	if err != nil {
		p.err = cmp.Or(p.err, err)
		return
	}
	line := fmt.Appendf(nil, `{"type":%q`, kind)
	if len(b) > len("{}") {
		line = append(line, ',')
	}
	p.write(append(append(line, b[1:]...), '\n'))
}

// summary prints the last JSON object.
func (p *printer) summary(s summaryJSON, err error) {
	p.summarized, s.Error = true, errorText(err)
	p.event("summary", s)
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return diag.Printable(err.Error())
}

// A style is a terminal's code for one.
type style string

const (
	bold   style = "1"
	red    style = "31"
	yellow style = "33"
	cyan   style = "36"
)

func (p *printer) paint(s style, text string) string {
	if !p.colour {
		return text
	}
	return "\x1b[" + string(s) + "m" + text + "\x1b[0m"
}

// trouble formats a count that is better zero.
func (p *printer) trouble(width int, n uint64) string {
	text := fmt.Sprintf("%*d", width, n)
	if n == 0 {
		return text
	}
	return p.paint(yellow, text)
}
