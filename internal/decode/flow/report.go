package flow

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
)

// A Report describes all that passed between two ends.
type Report struct {
	Wire       decode.Wire
	Start, End time.Duration // since the capture began
	Directions [2]*Direction // the first is from the end that spoke first
	Findings   []Finding
}

// A Direction is what one end sent. Operations and bytes count once, however
// often they were resent.
type Direction struct {
	From   End  `json:"src"`
	To     End  `json:"dst"`
	Sealed bool `json:"sealed"`
	Paths  int  `json:"paths,omitempty"`
	// Translated is another address under which the sender's packets were seen.
	Translated End `json:"src_translated,omitzero"`

	Packets   uint64 `json:"packets"`
	WireBytes uint64 `json:"wire_bytes"` // of UDP payload
	Opaque    uint64 `json:"opaque"`     // packets whose contents could not be read

	Messages uint64 `json:"messages"`
	Writes   uint64 `json:"writes"`
	Reads    uint64 `json:"reads"`
	Atomics  uint64 `json:"atomics"`
	Bytes    uint64 `json:"bytes"` // of the application
	// Goodput is Bytes over the time from the first to the ack of the last.
	Goodput float64 `json:"gbit_per_s"`

	Connections uint64    `json:"connections,omitempty"` // that it dialled, and the peer accepted
	Methods     []*Method `json:"methods,omitempty"`     // that it called, the slowest first

	Resends uint64 `json:"retransmits"`
	Lost    uint64 `json:"lost"` // on the native wire, and leaving out MTU probes that were seen
	// LossUnknown says that too few acks could be read for Lost to be a full count.
	LossUnknown bool   `json:"lost_unknown,omitempty"`
	Reordered   uint64 `json:"reordered"`
	Duplicates  uint64 `json:"duplicates"`
	Marked      uint64 `json:"ce_marks"` // as the capture shows or the acks report, whichever is more
	Missed      uint64 `json:"missed_by_capture"`

	// Round trips run from the capture point to the receiver and back.
	RoundTrips uint64 `json:"rtt_samples"`
	MinRTT     Micros `json:"rtt_min_us,omitempty"`
	MedianRTT  Micros `json:"rtt_p50_us,omitempty"`
	TailRTT    Micros `json:"rtt_p99_us,omitempty"`
	MaxRTT     Micros `json:"rtt_max_us,omitempty"`

	Trace *Trace `json:"-"` // nil unless asked for
}

// Micros is a duration that JSON shows in microseconds.
type Micros time.Duration

// MarshalJSON returns the number of microseconds.
func (m Micros) MarshalJSON() ([]byte, error) { return json.Marshal(float64(m) / 1e3) }

func (m Micros) String() string { return decode.Duration(time.Duration(m)) }

func (f *flow) report(end time.Duration) *Report {
	r := &Report{Wire: f.wire, Start: f.first, End: f.last}
	_, mixed := f.mixedUp()
	for i, s := range f.sides {
		s.Marked = max(s.Marked, s.reportedMarks)
		s.Lost = s.lostBefore + s.lostPast
		s.LossUnknown = f.wire == decode.Native && s.Packets > 0 && (s.acksRead == 0 || s.Opaque == 0 && s.acksHidden > s.acksRead)
		if s.lastByte > s.firstByte {
			s.Goodput = 8 * float64(s.Bytes) / float64(s.lastByte-s.firstByte)
		}
		if mixed {
			s.Reordered = 0
		}
		if mixed || f.untimed {
			s.useRoundTrips(histogram{}, Series{})
		} else {
			s.chooseRoundTrips()
		}
		h := &s.rtt
		s.RoundTrips, s.MinRTT, s.MaxRTT = h.n, Micros(h.min), Micros(h.max)
		s.MedianRTT, s.TailRTT = Micros(h.quantile(0.5)), Micros(h.quantile(0.99))
		s.Methods = s.sortedMethods()
		r.Directions[i] = &s.Direction
	}
	r.Findings = f.findings(end)
	return r
}

// MarshalJSON returns an object of type "flow".
func (r *Report) MarshalJSON() ([]byte, error) {
	type finding struct {
		Kind Kind    `json:"kind"`
		Text string  `json:"text"`
		At   float64 `json:"at_s"`
		For  float64 `json:"duration_s,omitempty"`
	}
	findings := make([]finding, len(r.Findings))
	for i, f := range r.Findings {
		findings[i] = finding{f.Kind, f.Text, f.At.Seconds(), f.For.Seconds()}
	}
	return json.Marshal(struct {
		Type       string        `json:"type"`
		Wire       decode.Wire   `json:"wire"`
		Start      float64       `json:"start_s"`
		Duration   float64       `json:"duration_s"`
		Directions [2]*Direction `json:"directions"`
		Findings   []finding     `json:"findings"`
	}{"flow", r.Wire, r.Start.Seconds(), (r.End - r.Start).Seconds(), r.Directions, findings})
}

// String returns several lines, each with its end, that fit decode.Columns.
func (r *Report) String() string {
	var b strings.Builder
	d, wire := r.Directions[0], fmt.Sprintf(" %s wire,", r.Wire)
	if d.Sealed {
		wire += " encrypted,"
	}
	b.WriteString(decode.Wrap("", 1, d.From.String(), "<> "+d.To.String(), wire, decode.Duration(r.End-r.Start)+" from "+clock(r.Start)))
	for _, d := range r.Directions {
		d.describe(&b, r.Wire)
	}
	for _, f := range r.Findings {
		b.WriteString(decode.WrapText("  finding: ", 4, f.Text))
	}
	if len(r.Findings) == 0 {
		b.WriteString("  no findings\n")
	}
	return b.String()
}

func (d *Direction) describe(b *strings.Builder, w decode.Wire) {
	b.WriteString(decode.Wrap("  ", 2, d.From.String(), "> "+d.To.String()))
	line := func(label string, parts ...string) {
		for i := range len(parts) - 1 {
			parts[i] += ","
		}
		label = fmt.Sprintf("    %-11s ", label)
		b.WriteString(decode.Wrap(label, len(label), parts...))
	}
	if d.Translated != (End{}) {
		line("NAT", "also seen as "+d.Translated.String())
	}
	var parts []string
	optional := func(n uint64, text string) {
		if n > 0 {
			parts = append(parts, text)
		}
	}

	if d.Packets == 0 {
		line("packets", "0")
		return
	}
	hidden := d.Opaque > 0 && d.Bytes == 0 && d.Messages == 0
	parts = []string{fmt.Sprintf("%d (%s)", d.Packets, decode.Bytes(d.WireBytes))}
	if !hidden {
		parts = append(parts, fmt.Sprintf("%d resent", d.Resends))
	}
	switch {
	case d.LossUnknown:
		parts = append(parts, "loss unknown")
	case !hidden && w == decode.Native:
		parts = append(parts, fmt.Sprintf("%d lost", d.Lost))
	}
	parts = append(parts, fmt.Sprintf("%d reordered", d.Reordered))
	optional(d.Duplicates, fmt.Sprintf("%d duplicated", d.Duplicates))
	optional(d.Marked, fmt.Sprintf("%d marked by ECN", d.Marked))
	optional(d.Opaque, fmt.Sprintf("%d with contents hidden", d.Opaque))
	if d.Paths > 1 {
		parts = append(parts, fmt.Sprintf("on %d paths", d.Paths))
	}
	line("packets", parts...)

	if d.Messages+d.Writes+d.Reads+d.Atomics+d.Connections+d.Bytes > 0 {
		parts = nil
		optional(d.Connections, decode.Count(d.Connections, "connection"))
		optional(d.Messages, decode.Count(d.Messages, "message"))
		optional(d.Writes, decode.Count(d.Writes, "write"))
		optional(d.Reads, decode.Count(d.Reads, "read"))
		optional(d.Atomics, decode.Count(d.Atomics, "atomic"))
		parts = append(parts, decode.Bytes(d.Bytes))
		if d.Goodput > 0 {
			parts = append(parts, "goodput "+decode.Rate(d.Goodput*1e9))
		}
		line("carried", parts...)
	}
	for _, m := range d.Methods {
		parts = []string{fmt.Sprintf("%+q", m.Name), decode.Count(m.Calls, "call")}
		optional(m.Failed, fmt.Sprintf("%d failed", m.Failed))
		optional(m.Canceled, fmt.Sprintf("%d canceled", m.Canceled))
		optional(m.Unfinished, fmt.Sprintf("%d unfinished", m.Unfinished))
		optional(m.times.n, "p50 "+m.Median.String())
		optional(m.times.n, "max "+m.Max.String())
		line("method", parts...)
	}
	if d.RoundTrips > 0 {
		line("round trip", "min "+d.MinRTT.String(), "p50 "+d.MedianRTT.String(), "p99 "+d.TailRTT.String(), "max "+d.MaxRTT.String(), decode.Count(d.RoundTrips, "sample"))
	}
}
