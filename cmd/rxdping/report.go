package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

var limitMeanings = map[rxd.Limit]string{
	rxd.LimitWindow:     "congestion control, so the network",
	rxd.LimitCredit:     "the receiver takes messages slower than they come",
	rxd.LimitReceiver:   "its socket buffer, or how fast it reads",
	rxd.LimitSocket:     "the sender's own link was full",
	diag.LimitSender:    "nothing else held data back for long, so a CPU or --window",
	diag.LimitRoundTrip: "each operation waits for its answer",
	diag.LimitOutage:    "the server or the path to it stopped answering",
	diag.LimitBitRate:   "-b asked for no more",
	diag.LimitNetwork:   "a bottleneck on the path queued or dropped the datagrams",
}

var signalMeanings = strings.NewReplacer("ecn", "ECN marks", "loss", "lost packets")

func describeLimit(l *diag.Limit) string {
	text, meaning := strings.ReplaceAll(string(l.By), "_", " "), limitMeanings[l.By]
	if l.Share > 0 {
		text += fmt.Sprintf(", %.0f%% of the time", 100*l.Share)
	}
	if l.By == diag.LimitRoundTrip && l.Share > 0 {
		meaning = "--window was full, and waited for the server's answers"
	}
	if l.Signals != nil {
		meaning = "congestion control, which saw " + signalMeanings.Replace(strings.Join(l.Signals, " and "))
	}
	return text + ": " + meaning
}

// printReport prints what reliability hid. The limit may be nil.
func (p *printer) printReport(r diag.Report, limit *diag.Limit) {
	link, total, own := describeLink(r.Link), r.Total(), r.Client
	if r.Server != nil {
		link += "; the server's is " + r.Server.Link
	}
	if r.ServerVersion != "" {
		p.field("server", "rxdping %s", r.ServerVersion)
	}
	p.field("link", "%s", link)
	p.field("fallback", "%s", diag.Printable(r.Link.Fallback))
	for _, path := range r.Paths {
		p.field("path", "%s", describePath(path, len(r.Paths) > 1))
	}
	count := func(name string, total, own uint64) {
		text := p.trouble(0, total)
		if r.Server != nil && total > 0 {
			text += fmt.Sprintf(" (client %d, server %d)", own, total-own)
		}
		p.field(name, "%s", text)
	}
	count("resends", total.Retransmits, own.Retransmits)
	count("  needless", total.Needless, own.Needless)
	count("ECN marks", total.ECNMarks, own.ECNMarks)
	count("socket drops", total.SocketDrops, own.SocketDrops)
	p.field("other drops", "%s", cmp.Or(describeCounts(total.Drops), "0"))
	p.field("link counts", "%s", describeCounts(r.Extra))
	if limit == nil {
		return
	}
	p.field("limited by", "%s", describeLimit(limit))
	if limit.By == rxd.LimitReceiver || total.SocketDrops > 0 {
		p.field("to tune", "%s", bufferAdvice(r.Link))
	}
}

var onOff = map[bool]string{true: "on", false: "off"}

func describeLink(l udpx.LinkInfo) string {
	return fmt.Sprintf("%s (GSO %s, GRO %s, buffer %s)", l.Name, onOff[l.GSO], onOff[l.GRO], sizeText(l.RecvBuffer))
}

func describePath(p rxd.PathStats, ofSeveral bool) string {
	text := fmt.Sprintf("the client sends packets of up to %d bytes", p.MaxPayload)
	if ofSeveral {
		from := fmt.Sprint("rail ", p.Rail)
		if p.LocalPort != 0 {
			from += fmt.Sprint(", port ", p.LocalPort)
		}
		text = fmt.Sprintf("%s to %v carried %s; %s", from, p.Remote, decode.Bytes(p.BytesSent), text)
	}
	if !p.Up {
		text += ", down"
	}
	if p.Fallback != "" {
		text += "; " + p.Fallback
	}
	return text
}

// describeCounts lists those that are not zero.
func describeCounts(counts map[string]uint64) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		if counts[name] > 0 {
			parts = append(parts, fmt.Sprint(counts[name], " ", name))
		}
	}
	return strings.Join(parts, ", ")
}

// troubleHeading and troubleColumns end the rows of every table. The drops are
// those of the sockets.
const troubleHeading = " resends needless drops"

func (p *printer) troubleColumns(c diag.Trouble) string {
	return " " + p.trouble(7, c.Retransmits) + " " + p.trouble(8, c.Needless) + " " + p.trouble(5, c.SocketDrops)
}

// sizeText gives a size exactly, in the largest unit that divides n.
func sizeText(n int) string {
	units := []string{"B", "KiB", "MiB", "GiB"}
	for n > 0 && n%1024 == 0 && len(units) > 1 {
		n, units = n/1024, units[1:]
	}
	return fmt.Sprint(n, " ", units[0])
}

// figure gives at least three significant digits, and never an exponent.
func figure[T ~float64](v T) string {
	decimals := 0
	for limit := T(99.95); v > 0 && v < limit && decimals < 6; limit /= 10 {
		decimals++
	}
	return strconv.FormatFloat(float64(v), 'f', decimals, 64)
}

// count adds a test to the summary, and prints how many operations were sent and how many arrived.
func (c *client) count(n diag.Counts, limit *diag.Limit) {
	c.out.sum.Add(n)
	c.out.sum.Limit = limit
	text := fmt.Sprintf("%d sent, %d received", n.Sent, n.Received)
	switch {
	case n.Sent == 0 && n.Received == 0:
		return
	case n.Received < n.Sent:
		text += ", " + c.out.paint(red, figure(100*float64(n.Sent-n.Received)/float64(n.Sent))+"% lost")
	}
	if n.Corrupt > 0 {
		text += ", " + c.out.paint(red, fmt.Sprint(n.Corrupt, " corrupt"))
	} else if c.test.Verify && n.Received > 0 {
		text += ", all verified"
	}
	c.out.printf("\n")
	c.out.field("operations", "%s", text)
}
