package main

import (
	"cmp"
	"fmt"
	"math"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/rxd"
)

// A spanJSON is an interval, or a whole stream.
type spanJSON struct {
	Size     int       `json:"size"`
	Mode     diag.Mode `json:"mode"`
	DataFrom string    `json:"data_from"`
	Window   int       `json:"window"`
	Flows    int       `json:"parallel"`
	BitRate  int64     `json:"bitrate,omitempty"`
	From     float64   `json:"from_s"`
	To       float64   `json:"to_s"`
	countsJSON
	*rateJSON
	*limitJSON
	*loadJSON
	diag.Trouble
}

func (s *session) newSpanJSON(t diag.Test, span diag.Span) spanJSON {
	return spanJSON{
		t.Size, t.Mode, dataFrom(t), t.Window, s.flags.flows, t.BitRate, seconds(span.From), seconds(span.To),
		countsJSON{span.Out.Sent + span.In.Sent, span.Out.Received + span.In.Received, span.Corrupt},
		newRateJSON(t, span), newLimitJSON(span), newLoadJSON(span, s.flags.dgram), span.Counters.Trouble,
	}
}

func dataFrom(t diag.Test) string {
	switch client, server := t.DataFrom(); {
	case client && server:
		return "both"
	case server:
		return "server"
	}
	return "client"
}

type rateJSON struct {
	Bytes    uint64  `json:"bytes"`
	Gbit     float64 `json:"gbit_per_s"`
	Messages float64 `json:"msgs_per_s"`
	*bidirJSON
}

// bidirJSON has each end's operations. One direction may finish before the
// other, so each has its own time.
type bidirJSON struct {
	Forward        float64 `json:"forward_gbit_per_s"`
	ForwardBytes   uint64  `json:"forward_bytes"`
	ForwardSeconds float64 `json:"forward_seconds"`
	Reverse        float64 `json:"reverse_gbit_per_s"`
	ReverseBytes   uint64  `json:"reverse_bytes"`
	ReverseSeconds float64 `json:"reverse_seconds"`
}

func newRateJSON(t diag.Test, s diag.Span) *rateJSON {
	size := uint64(t.Size)
	gbit := func(perSecond float64) float64 { return perSecond * float64(size) * 8 / 1e9 }
	r := &rateJSON{Bytes: (s.Out.Received + s.In.Received) * size, Gbit: gbit(s.PerSecond()), Messages: s.PerSecond()}
	if t.Mode == diag.Bidir {
		r.bidirJSON = &bidirJSON{
			gbit(s.Out.PerSecond()), s.Out.Received * size, seconds(s.Out.Elapsed),
			gbit(s.In.PerSecond()), s.In.Received * size, seconds(s.In.Elapsed),
		}
	}
	return r
}

type limitJSON struct {
	Limit rxd.Limit `json:"limited_by"`
	Share float64   `json:"limited_share,omitempty"`
	// Signals are what congestion control had to go by, when it is the limit.
	Signals []string `json:"congestion_signals,omitempty"`
}

func newLimitJSON(s diag.Span) *limitJSON {
	if s.Limit == "" {
		return nil
	}
	l := &limitJSON{Limit: s.Limit, Share: math.Round(s.LimitShare*100) / 100}
	if s.Limit == rxd.LimitWindow && s.Senders.ECNMarks > 0 {
		l.Signals = append(l.Signals, "ecn")
	}
	if s.Limit == rxd.LimitWindow && s.Senders.Lost() > 0 {
		l.Signals = append(l.Signals, "loss")
	}
	return l
}

// loadJSON says how the path behaved under a stream.
type loadJSON struct {
	Outage    float64  `json:"outage_s"`
	Resent    *float64 `json:"resent_share,omitempty"`
	LoadedRTT float64  `json:"loaded_rtt_us,omitempty"`
	LeastRTT  float64  `json:"least_rtt_us,omitempty"`
}

func newLoadJSON(s diag.Span, dgram bool) *loadJSON {
	l := &loadJSON{Outage: seconds(s.Outage), LoadedRTT: micros(s.LoadedRTT), LeastRTT: micros(s.LeastRTT)}
	if s.SendersSent > 0 && !dgram {
		l.Resent = new(float64(s.Senders.Retransmits) / float64(s.SendersSent))
	}
	return l
}

func (s *session) describeStream(t diag.Test) string {
	text := fmt.Sprintf("%ss of %s, data from ", s.flags.noun(), sizeText(t.Size))
	text += map[string]string{"client": "the client", "server": "the server", "both": "both ends"}[dataFrom(t)]
	text += fmt.Sprintf(", up to %d in flight", t.Window)
	if t.BitRate > 0 {
		text += ", at " + decode.Rate(float64(t.BitRate))
	}
	if s.flags.flows > 1 {
		text += fmt.Sprintf(", on each of %d flows", s.flags.flows)
	}
	return text
}

func (s *session) printInterval(t diag.Test, span diag.Span) {
	const columns = "%13s %8s %9s %8s%s  %s\n"
	out, row := s.out, s.newSpanJSON(t, span)
	if span.From == 0 {
		out.printf(columns, "seconds", "Gbit/s", "ops/s", "trip µs", troubleHeading, "limited by")
	}
	rtt := "-"
	if span.LoadedRTT > 0 {
		rtt = figure(row.LoadedRTT)
	}
	out.printf(columns, fmt.Sprintf("%.2f-%.2f", row.From, row.To), figure(row.Gbit), figure(row.Messages),
		rtt, out.troubleColumns(span.Counters), cmp.Or(string(span.Limit), "-"))
	out.event("interval", row)
}

func (s *session) printStream(t diag.Test, whole diag.Span, result spanJSON) {
	out := s.out
	out.printf("\n")
	out.printCounts(result.countsJSON, t.Verify)
	out.field("goodput", "%s: %s in %s", out.paint(bold, decode.Rate(result.Gbit*1e9)), decode.Bytes(result.Bytes), decode.Duration(whole.To))
	if t.Mode == diag.Bidir {
		fromClient, fromServer := whole.Out, whole.In
		if t.Op == diag.Read {
			fromClient, fromServer = fromServer, fromClient
		}
		direction := func(name string, o diag.Operations) {
			bits := o.PerSecond() * float64(t.Size) * 8
			out.field(name, "%s: %s in %s", decode.Rate(bits), decode.Bytes(o.Received*uint64(t.Size)), decode.Duration(o.Elapsed))
		}
		direction("  from client", fromClient)
		direction("  from server", fromServer)
	}
	out.field("rate", "%s %ss/s", out.paint(bold, figure(result.Messages)), s.flags.noun())
	if result.Resent != nil {
		out.field("resent", "%s%% of the %d packets sent", figure(100**result.Resent), whole.SendersSent)
	}
	if whole.LoadedRTT > 0 {
		out.field("round trip", "%s under load; the shortest was %s", decode.Duration(whole.LoadedRTT), decode.Duration(whole.LeastRTT))
	}
	if whole.Outage > 0 {
		out.field("outage", "%s", out.paint(red, "no answer came from the server for "+decode.Duration(whole.Outage)))
	}
}
