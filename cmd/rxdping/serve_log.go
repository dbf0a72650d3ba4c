package main

import (
	"fmt"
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
	lines   chan func()
	omitted atomic.Int64
}

// add takes an event of the server's.
func (l *serveLog) add(event any) {
	var kind, text string
	switch e := event.(type) {
	case diag.Served:
		l.served.Tests++
		if e.Error != "" {
			l.served.Failed++
		}
		kind, text = "test", fmt.Sprintf("%v: %s", e.Client, l.out.describeTest(e))
	case diag.MeshServed:
		kind, text = "mesh_request", fmt.Sprintf("%v: mesh, pinged %s", e.Client, decode.Count(e.Peers, "server"))
	case diag.Refusal:
		verdict := "refused: "
		if e.GaveUp {
			verdict = "the client gave up: "
		}
		kind, text = "refused", fmt.Sprintf("%v: %s", e.Client, l.out.paint(red, verdict+e.Reason))
	}
	if l.quiet && kind != "refused" {
		return
	}
	now := time.Now()
	select {
	case l.lines <- func() { l.out.printLogLine(now, text, kind, event) }:
	default:
		l.omitted.Add(1)
	}
}

func (p *printer) printLogLine(at time.Time, text, kind string, fields any) {
	p.printf("%s %s %s\n", timeText(at), diag.Printable(p.localHost), text)
	p.eventAt(at, kind, fields)
}

func (p *printer) describeTest(t diag.Served) string {
	text := "bad request"
	if t.Mode != "" {
		text = fmt.Sprintf("%s, %s of %s", strings.ReplaceAll(string(t.Mode), "_", " "), t.Op, sizeText(t.Size))
	}
	if t.Seconds > 0 {
		text += fmt.Sprintf(", %v, %s", t.Seconds, decode.Count(t.Retransmits, "resend"))
	}
	if t.Error != "" {
		text += ": " + p.paint(red, t.Error)
	}
	return text
}
