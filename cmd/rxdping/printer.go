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
	headed           bool  // whether a heading has been printed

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

func (p *printer) write(format string, args ...any) {
	_, err := fmt.Fprintf(p.stdout, format, args...)
	p.err = cmp.Or(p.err, err)
}

func (p *printer) printf(format string, args ...any) {
	if !p.json {
		p.write(format, args...)
	}
}

// field prints a line of a summary, unless it has nothing to say.
func (p *printer) field(name, format string, args ...any) {
	const nameWidth = 14
	if text := fmt.Sprintf(format, args...); text != "" {
		p.printf("%s", decode.WrapText(fmt.Sprintf("%-*s", nameWidth, name), nameWidth, text))
	}
}

// heading starts a section, with a blank line after the one before.
func (p *printer) heading(format string, args ...any) {
	if p.headed {
		p.printf("\n")
	}
	p.headed = true
	p.printf("%s", decode.WrapText("", 2, p.paint(bold, fmt.Sprintf(format, args...))))
}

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
	p.write("%s,%s\n", line[:len(line)-1], rest[1:])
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
	plain  style = ""
	bold   style = "1"
	red    style = "31"
	yellow style = "33"
	cyan   style = "36"
)

func (p *printer) paint(s style, text string) string {
	if !p.colour || s == plain {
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

// These are the groups of keys in --json, which docs/rxdping.md promises to
// scripts: add to them, and never rename. The same goes for the results of package
// diag. A group that is nil is left out.

// stampJSON starts every object.
type stampJSON struct {
	Type      string `json:"type"`
	Time      string `json:"time"`
	LocalHost string `json:"local_host"`
}

type summaryJSON struct {
	Version       string `json:"version"`
	ServerVersion string `json:"server_version,omitempty"`
	*setupJSON
	Link         string       `json:"link,omitempty"`
	LinkFallback string       `json:"link_fallback,omitempty"`
	Seconds      diag.Seconds `json:"seconds,omitempty"`
	*diag.Counts
	*diag.Times
	*diag.Rate
	*diag.Limit
	*diag.Load
	*diag.Trouble
	*endsJSON
	*servedJSON
	*hostsJSON
	*meshJSON
	Interfaces int    `json:"interfaces,omitempty"`
	Secret     string `json:"secret,omitempty"`
	Error      string `json:"error,omitempty"`
}

type setupJSON struct {
	Peer      string  `json:"peer"`
	Op        diag.Op `json:"op"`
	Wire      string  `json:"wire"`
	Encrypted bool    `json:"encrypted"`
	Verify    bool    `json:"verify"`
}

type startJSON struct {
	*setupJSON
	Link    string `json:"link"`
	Version string `json:"version"`
}

type endsJSON struct {
	Packets      uint64            `json:"packets"`
	Server       *serverJSON       `json:"server,omitempty"`
	Paths        []pathJSON        `json:"paths,omitempty"`
	LinkCounters map[string]uint64 `json:"link_counters,omitempty"`
}

// serverJSON is the server's part of the totals.
type serverJSON struct {
	Link string `json:"link"`
	diag.Trouble
}

type pathJSON struct {
	Rail       int         `json:"rail"`
	Remote     string      `json:"remote"`
	Up         bool        `json:"up"`
	RTT        diag.Micros `json:"rtt_us"`
	MaxPayload int         `json:"max_payload"`
	BytesSent  uint64      `json:"bytes_sent"`
	Fallback   string      `json:"fallback,omitempty"`
}

type servedJSON struct {
	Tests  int `json:"tests"`
	Failed int `json:"failed_tests"`
}

func (s *summaryJSON) setReport(r diag.Report) {
	s.Link, s.LinkFallback, s.Trouble = r.Link.Name, r.Link.Fallback, new(r.Total())
	s.ServerVersion = r.ServerVersion
	s.endsJSON = &endsJSON{Packets: r.Client.Packets, LinkCounters: r.Extra}
	if r.Server != nil {
		s.Server = &serverJSON{r.Server.Link, r.Server.Trouble}
	}
	for _, p := range r.Paths {
		s.Paths = append(s.Paths, pathJSON{p.Rail, p.Remote.String(), p.Up, diag.InMicros(p.RTT), p.MaxPayload, p.BytesSent, p.Fallback})
	}
}

// timeText gives a time in RFC 3339's form, in UTC so that the logs of many hosts sort together.
func timeText(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }
