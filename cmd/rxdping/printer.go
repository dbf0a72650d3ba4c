package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"time"

	"golang.org/x/term"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

// A printer writes results as text or as JSON. Commands offer it both, and it
// prints the one that was asked for.
type printer struct {
	stdout, stderr   io.Writer
	json             bool
	terminal, colour bool
	columns          int // of the terminal; zero without one
	localHost        string
	err              error // the first that writing gave

	// A command adds to these, for finish.
	sum        summaryJSON
	summarized bool           // the command prints a summary of its own
	start      time.Time      // zero unless the run is timed
	closers    []func() error // for the files that the run writes
}

func newPrinter(stdout, stderr io.Writer) *printer {
	p := &printer{stdout: stdout, stderr: stderr}
	if f, ok := stdout.(*os.File); ok {
		p.terminal = term.IsTerminal(int(f.Fd()))
		p.columns, _, _ = term.GetSize(int(f.Fd())) // it fails unless this is a terminal
	}
	p.localHost, _ = os.Hostname() // a host without a name can still run tests
	// Windows' old console would show the escapes; its Terminal sets WT_SESSION.
	capable := os.Getenv("TERM") != "dumb" && (runtime.GOOS != "windows" || os.Getenv("WT_SESSION") != "")
	p.colour = p.terminal && capable && os.Getenv("NO_COLOR") == ""
	return p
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
	const nameWidth = 14
	p.printf("%s", decode.WrapText(fmt.Sprintf("%-*s", nameWidth, name), nameWidth, fmt.Sprintf(format, args...)))
}

func (p *printer) heading(text string) { p.printf("%s", decode.WrapText("", 2, p.paint(bold, text))) }

// complain prints an error or a warning.
func (p *printer) complain(prefix, text string) {
	fmt.Fprint(p.stderr, decode.WrapText(prefix, 2, diag.Printable(text)))
}

func (p *printer) warnf(format string, args ...any) {
	p.complain("rxdping: warning: ", fmt.Sprintf(format, args...))
}

// event prints the fields of a struct as one JSON object of the given type.
func (p *printer) event(kind string, fields any) { p.eventAt(time.Now(), kind, fields) }

func (p *printer) eventAt(at time.Time, kind string, fields any) {
	if !p.json {
		return
	}
	rest, err := json.Marshal(fields)
	if err != nil {
		p.err = cmp.Or(p.err, err)
		return
	}
	line, _ := json.Marshal(stampJSON{kind, timeText(at), p.localHost}) // strings always encode
	// Join the two objects: drop the closing brace of one, and the opening brace of the other.
	p.write(fmt.Appendf(nil, "%s,%s\n", line[:len(line)-1], rest[1:]))
}

// finish closes the files and prints the last JSON object, whatever became of the
// command. It returns the error of the whole run.
func (p *printer) finish(err error) error {
	for _, closeFile := range p.closers {
		err = errors.Join(err, closeFile())
	}
	if !p.start.IsZero() {
		p.sum.Seconds = diag.InSeconds(time.Since(p.start))
	}
	p.sum.Version, p.sum.Error = diag.Version(), diag.ErrorText(err)
	if !p.summarized {
		p.event("summary", p.sum)
	}
	return cmp.Or(err, p.err)
}

// A style is a terminal's code for a colour or for bold text.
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

// trouble formats a count that should be zero, in colour if it is not.
func (p *printer) trouble(width int, n uint64) string {
	text := fmt.Sprintf("%*d", width, n)
	if n == 0 {
		return text
	}
	return p.paint(yellow, text)
}
