package diag

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A Tally counts one end's operations in a test.
type Tally struct {
	Issued    uint64 `json:"issued"`
	Completed uint64 `json:"completed"`
	Received  uint64 `json:"received"` // messages from the other end
	Corrupt   uint64 `json:"corrupt"`
}

// Trouble is what reliability hides. Its keys are also those of rxdping --json.
type Trouble struct {
	Retransmits uint64            `json:"retransmits"`
	Needless    uint64            `json:"needless_retransmits"`
	SocketDrops uint64            `json:"socket_drops"`
	Drops       map[string]uint64 `json:"drops"`     // by reason; not nil in a sum or a difference
	ECNMarks    uint64            `json:"ecn_marks"` // on the packets sent
}

// Counters describe the traffic of one end.
type Counters struct {
	Link    string      `json:"link"`
	Packets uint64      `json:"packets"` // sent and received
	Sent    uint64      `json:"sent"`    // packets
	Limited rxd.Limited `json:"limited"`
	Trouble
}

func countersOf(link string, s rxd.Stats) Counters {
	return Counters{
		Link: link, Packets: s.PacketsSent + s.PacketsReceived, Sent: s.PacketsSent, Limited: s.Limited,
		Trouble: Trouble{s.Retransmits, s.NeedlessRetransmits, s.Link.RxDropped, s.Drops, s.ECNMarks},
	}
}

// plus returns c + sign*d. Unsigned arithmetic wraps, so a sign of -1 subtracts.
func (c Counters) plus(sign int64, d Counters) Counters {
	k, t := uint64(sign), time.Duration(sign)
	c.Packets += k * d.Packets
	c.Sent += k * d.Sent
	c.ECNMarks += k * d.ECNMarks
	c.Retransmits += k * d.Retransmits
	c.Needless += k * d.Needless
	c.SocketDrops += k * d.SocketDrops
	c.Limited.Window += t * d.Limited.Window
	c.Limited.Credit += t * d.Limited.Credit
	c.Limited.Receiver += t * d.Limited.Receiver
	c.Limited.Socket += t * d.Limited.Socket
	drops := make(map[string]uint64)
	maps.Copy(drops, c.Drops)
	for reason, n := range d.Drops {
		drops[reason] += k * n
		if drops[reason] == 0 {
			delete(drops, reason)
		}
	}
	c.Drops = drops
	return c
}

// Plus returns the sum of c and d, under c's link.
func (c Counters) Plus(d Counters) Counters { return c.plus(1, d) }

// Since returns what has been counted since an earlier reading.
func (c Counters) Since(earlier Counters) Counters { return c.plus(-1, earlier) }

func (c *Counters) escape() {
	drops := make(map[string]uint64)
	for reason, n := range c.Drops {
		drops[Printable(reason)] = n
	}
	c.Link, c.Drops = Printable(c.Link), drops
}

// Lost returns how many packets were sent again because they had not arrived.
func (c Counters) Lost() uint64 { return c.Retransmits - min(c.Retransmits, c.Needless) }

// A Report is what a client knows of both ends since it opened.
type Report struct {
	Client Counters
	Server *Counters // over the tests that ended in order; nil if none has
	Link   udpx.LinkInfo
	Extra  map[string]uint64 // the link's own counters
	Paths  []rxd.PathStats   // as they last were

	ServerVersion string // empty if the server has not told it
	serverTests   int    // how many tests Server covers
}

// Answered reports whether any packet has come back.
func (r Report) Answered() bool { return r.Client.Packets > r.Client.Sent }

// addFlow adds the report of another flow to the same server.
func (r *Report) addFlow(flow Report) {
	r.Client = r.Client.Plus(flow.Client)
	r.serverTests += flow.serverTests
	if r.Server != nil && flow.Server != nil {
		// The server's drops are those of its whole port, so each flow reports the same ones.
		theirs := *flow.Server
		theirs.SocketDrops, theirs.Drops = 0, nil
		r.Server = new(r.Server.Plus(theirs))
	}
	r.Server = cmp.Or(r.Server, flow.Server)
	r.Paths = slices.Clone(r.Paths)
	for i := range min(len(r.Paths), len(flow.Paths)) {
		r.Paths[i].BytesSent += flow.Paths[i].BytesSent
	}
}

// Total returns the counters of both ends together.
func (r Report) Total() Counters {
	return r.Client.Plus(*cmp.Or(r.Server, new(Counters)))
}
