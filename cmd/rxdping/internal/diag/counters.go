package diag

import (
	"cmp"
	"maps"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// Micros is a time in microseconds.
type Micros float64

// InMicros converts a duration.
func InMicros(d time.Duration) Micros { return Micros(d) / 1e3 }

// String gives a dash for zero, which stands for a time that is not known.
func (m Micros) String() string {
	if m == 0 {
		return "-"
	}
	return Seconds(m / 1e6).String()
}

// Seconds is a time in seconds.
type Seconds float64

// InSeconds converts a duration, to the microsecond.
func InSeconds(d time.Duration) Seconds { return Seconds(d.Microseconds()) / 1e6 }

func (s Seconds) String() string { return decode.Duration(time.Duration(s * 1e9)) }

// A Tally counts one end's operations in a test.
type Tally struct {
	Issued    uint64 `json:"issued"`
	Completed uint64 `json:"completed"`
	Received  uint64 `json:"received"` // messages from the other end
	Corrupt   uint64 `json:"corrupt"`
}

// Counts say what became of operations.
type Counts struct {
	Sent     uint64 `json:"sent"`
	Received uint64 `json:"received"`
	Corrupt  uint64 `json:"corrupt"`
}

// Add adds d to c.
func (c *Counts) Add(d Counts) {
	*c = Counts{c.Sent + d.Sent, c.Received + d.Received, c.Corrupt + d.Corrupt}
}

// Trouble is what reliability hides.
type Trouble struct {
	Retransmits uint64            `json:"retransmits"`
	Needless    uint64            `json:"needless_retransmits"`
	SocketDrops uint64            `json:"socket_drops"`
	Drops       map[string]uint64 `json:"drops"`     // by reason; not nil in a sum or a difference
	ECNMarks    uint64            `json:"ecn_marks"` // on the packets sent
}

// Lost returns how many packets were sent again because they had not arrived.
func (t Trouble) Lost() uint64 { return t.Retransmits - min(t.Retransmits, t.Needless) }

// heard reports whether any packet has come to the end.
func (c Counters) heard() bool { return c.Packets > c.Sent }

// Counters describe the traffic of one end.
type Counters struct {
	Link    string      `json:"link"`
	Packets uint64      `json:"packets"` // sent and received
	Sent    uint64      `json:"sent"`    // packets
	Limited rxd.Limited `json:"limited"`
	Trouble
}

func (l *loop) countersOf(s rxd.Stats) Counters {
	return Counters{
		Link: l.ep.Info().Link.Name, Packets: s.PacketsSent + s.PacketsReceived, Sent: s.PacketsSent, Limited: s.Limited,
		Trouble: Trouble{s.Retransmits, s.NeedlessRetransmits, s.Link.RxDropped, s.Drops, s.ECNMarks},
	}
}

// plus returns c + sign*d, as the other methods of this name do. It keeps c's link, and takes nil for zero.
func (c Counters) plus(sign int, d *Counters) Counters {
	sum := Counters{Link: c.Link, Trouble: Trouble{Drops: make(map[string]uint64)}}
	observe.Add(&sum, c)
	observe.AddTimes(&sum, sign, *cmp.Or(d, new(Counters)))
	maps.DeleteFunc(sum.Drops, func(_ string, n uint64) bool { return n == 0 })
	return sum
}

// A Report is what a client knows of both ends since it opened.
type Report struct {
	Client Counters
	Server *Counters // over the tests that ended in order; nil if none has
	Link   udpx.LinkInfo
	Extra  map[string]uint64 // the link's own counters
	Paths  []rxd.PathStats   // as they last were

	ServerVersion string // empty if the server has not told it
}

// Total returns the trouble of both ends together.
func (r Report) Total() Trouble { return r.Client.plus(1, r.Server).Trouble }
