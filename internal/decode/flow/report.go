package flow

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
)

// A Report describes all that passed between two ends.
type Report struct {
	Type       string        `json:"type"` // always "flow"
	Wire       decode.Wire   `json:"wire"`
	Start      Seconds       `json:"start_s"` // since the capture began
	Duration   Seconds       `json:"duration_s"`
	Directions [2]*Direction `json:"directions"` // the first is from the end that spoke first
	Findings   []Finding     `json:"findings"`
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

	Trace Trace `json:"-"` // empty unless asked for
}

// Micros is a duration that JSON shows in microseconds.
type Micros time.Duration

// MarshalJSON returns the number of microseconds.
func (m Micros) MarshalJSON() ([]byte, error) { return json.Marshal(float64(m) / 1e3) }

func (m Micros) String() string { return decode.Duration(time.Duration(m)) }

// Seconds is a duration that JSON shows in seconds.
type Seconds time.Duration

// MarshalJSON returns the number of seconds.
func (s Seconds) MarshalJSON() ([]byte, error) { return json.Marshal(time.Duration(s).Seconds()) }

func (f *flow) report(end time.Duration) *Report {
	_, mixed := f.mixedUp()
	for i, s := range f.sides {
		s.Marked = max(s.Marked, s.reportedMarks)
		s.Lost = s.lostBefore + s.lostPast
		s.LossUnknown = f.Wire == decode.Native && s.Packets > 0 && (s.acksRead == 0 || s.Opaque == 0 && s.acksHidden > s.acksRead)
		if s.lastByte > s.firstByte {
			s.Goodput = 8 * float64(s.Bytes) / float64(s.lastByte-s.firstByte)
		}
		if mixed {
			s.Reordered = 0
		}
		s.timing = s.bestTiming()
		if mixed || f.untimed {
			s.timing = timing{}
		}
		h := &s.rtt
		s.Trace.RTT = s.trace
		s.RoundTrips, s.MinRTT, s.MaxRTT = h.n, Micros(h.min), Micros(h.max)
		s.MedianRTT, s.TailRTT = Micros(h.quantile(0.5)), Micros(h.quantile(0.99))
		s.sortMethods()
		f.Directions[i] = &s.Direction
	}
	f.Start, f.Duration = Seconds(f.start), Seconds(f.end-f.start)
	f.judge(end)
	return &f.Report
}

// String returns several lines, each with its end, that fit decode.Columns.
func (r *Report) String() string {
	var b strings.Builder
	d := r.Directions[0]
	wire := fmt.Sprintf(" %s wire,%s", r.Wire, when(d.Sealed, " encrypted,"))
	b.WriteString(decode.Wrap("", 1, d.From.String(), "<> "+d.To.String(), wire, decode.Duration(time.Duration(r.Duration))+" from "+clock(time.Duration(r.Start))))
	for _, d := range r.Directions {
		d.describe(&b, r.Wire)
	}
	for _, f := range r.Findings {
		b.WriteString(decode.WrapText("  finding: ", 4, f.Text))
	}
	return b.String() + when(len(r.Findings) == 0, "  no findings\n")
}

func (d *Direction) describe(b *strings.Builder, w decode.Wire) {
	b.WriteString(decode.Wrap("  ", 2, d.From.String(), "> "+d.To.String()))
	// line leaves out the parts that are empty.
	line := func(label string, parts ...string) {
		parts = slices.DeleteFunc(parts, func(part string) bool { return part == "" })
		for i := range len(parts) - 1 {
			parts[i] += ","
		}
		label = fmt.Sprintf("    %-11s ", label)
		b.WriteString(decode.Wrap(label, len(label), parts...))
	}
	some := func(n uint64, what string) string { return when(n > 0, fmt.Sprint(n, " ", what)) }
	count := func(n uint64, noun string) string { return when(n > 0, decode.Count(n, noun)) }

	if d.Translated != (End{}) {
		line("NAT", "also seen as "+d.Translated.String())
	}
	if d.Packets == 0 {
		line("packets", "0")
		return
	}
	legible := d.Opaque == 0 || d.Bytes+d.Messages > 0
	line("packets",
		fmt.Sprintf("%d (%s)", d.Packets, decode.Bytes(d.WireBytes)),
		when(legible, fmt.Sprint(d.Resends, " resent")),
		when(d.LossUnknown, "loss unknown"),
		when(!d.LossUnknown && legible && w == decode.Native, fmt.Sprint(d.Lost, " lost")),
		fmt.Sprint(d.Reordered, " reordered"),
		some(d.Duplicates, "duplicated"),
		some(d.Marked, "marked by ECN"),
		some(d.Opaque, "with contents hidden"),
		when(d.Paths > 1, fmt.Sprintf("on %d paths", d.Paths)))
	if d.Messages+d.Writes+d.Reads+d.Atomics+d.Connections+d.Bytes > 0 {
		line("carried",
			count(d.Connections, "connection"),
			count(d.Messages, "message"),
			count(d.Writes, "write"),
			count(d.Reads, "read"),
			count(d.Atomics, "atomic"),
			decode.Bytes(d.Bytes),
			when(d.Goodput > 0, "goodput "+decode.Rate(d.Goodput*1e9)))
	}
	for _, m := range d.Methods {
		line("method",
			fmt.Sprintf("%+q", m.Name),
			count(m.Calls, "call"),
			some(m.Failed, "failed"),
			some(m.Canceled, "canceled"),
			some(m.Unfinished, "unfinished"),
			when(m.times.n > 0, "p50 "+m.Median.String()),
			when(m.times.n > 0, "max "+m.Max.String()))
	}
	if d.RoundTrips > 0 {
		line("round trip", "min "+d.MinRTT.String(), "p50 "+d.MedianRTT.String(), "p99 "+d.TailRTT.String(), "max "+d.MaxRTT.String(), count(d.RoundTrips, "sample"))
	}
}
