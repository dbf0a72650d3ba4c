package main

import (
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

// logBacklog is how many lines may wait for a slow reader of the output. More
// are left out, so that the reader never holds up a client.
const logBacklog = 4096

// A serveLog carries what a server has to say to the goroutine that prints it.
type serveLog struct {
	out     *printer
	quiet   bool
	served  servedJSON
	entries chan logEntry
	omitted atomic.Int64
}

// A logEntry is one line, both as text and as JSON.
type logEntry struct {
	at     time.Time
	text   string
	kind   string
	fields any
}

func (l *serveLog) add(text, kind string, fields any) {
	select {
	case l.entries <- logEntry{time.Now(), text, kind, fields}:
	default:
		l.omitted.Add(1)
	}
}

func (l *serveLog) print(e logEntry) {
	l.out.printf("%s %s %s\n", timeText(e.at), diag.Printable(l.out.localHost), e.text)
	l.out.eventAt(e.at, e.kind, e.fields)
}

type testJSON struct {
	Peer    string    `json:"peer"`
	Mode    diag.Mode `json:"mode,omitempty"`
	Op      diag.Op   `json:"op,omitempty"`
	Size    int       `json:"size"`
	Seconds float64   `json:"seconds"`
	countsJSON
	diag.Trouble
	Error string `json:"error,omitempty"`
}

func (l *serveLog) Test(t diag.Served) {
	l.served.Tests++
	if t.Err != nil {
		l.served.Failed++
	}
	if l.quiet {
		return
	}
	text := "bad request"
	if t.Test != (diag.Test{}) {
		text = fmt.Sprintf("%s, %s of %s", strings.ReplaceAll(string(t.Test.Mode), "_", " "), t.Test.Op, sizeText(t.Test.Size))
	}
	if t.Elapsed > 0 {
		text += fmt.Sprintf(", %s, %s", decode.Duration(t.Elapsed), decode.Count(t.Counters.Retransmits, "resend"))
	}
	if t.Err != nil {
		text += ": " + l.out.paint(red, errorText(t.Err))
	}
	l.add(fmt.Sprintf("%v: %s", t.Client, text), "test", testJSON{
		t.Client.String(), t.Test.Mode, t.Test.Op, t.Test.Size, seconds(t.Elapsed),
		countsJSON{t.Issued, t.Received, t.Corrupt}, t.Counters.Plus(diag.Counters{}).Trouble, errorText(t.Err),
	})
}

type meshRequestJSON struct {
	Peer  string `json:"peer"`
	Hosts int    `json:"hosts"`
}

func (l *serveLog) Mesh(client netip.AddrPort, peers int) {
	if !l.quiet {
		text := fmt.Sprintf("%v: mesh, pinged %s", client, decode.Count(uint64(peers), "server"))
		l.add(text, "mesh_request", meshRequestJSON{client.String(), peers})
	}
}

type refusedJSON struct {
	Peer   string `json:"peer"`
	Reason string `json:"reason"`
}

func (l *serveLog) Refusal(r diag.Refusal) {
	verdict := "refused: "
	if r.GaveUp {
		verdict = "the client gave up: "
	}
	text := fmt.Sprintf("%v: %s", r.Client, l.out.paint(red, verdict+r.Reason))
	l.add(text, "refused", refusedJSON{r.Client.String(), r.Reason})
}
