package diag

import (
	"maps"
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

// Counters are what reliability hides at one end.
type Counters struct {
	Link        string            `json:"link"`
	Packets     uint64            `json:"packets"` // sent and received
	Retransmits uint64            `json:"retransmits"`
	Needless    uint64            `json:"needless"`
	SocketDrops uint64            `json:"socket_drops"`
	Drops       map[string]uint64 `json:"drops"` // by reason
	Limited     rxd.Limited       `json:"limited"`
}

func countersOf(link string, s rxd.Stats) Counters {
	return Counters{
		Link: link, Packets: s.PacketsSent + s.PacketsReceived,
		Retransmits: s.Retransmits, Needless: s.NeedlessRetransmits,
		SocketDrops: s.Link.RxDropped, Drops: s.Drops, Limited: s.Limited,
	}
}

// plus returns c + sign*d. Unsigned arithmetic wraps, so a sign of -1 subtracts.
func (c Counters) plus(sign int64, d Counters) Counters {
	k, t := uint64(sign), time.Duration(sign)
	c.Packets += k * d.Packets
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
		if drops[reason] += k * n; drops[reason] == 0 {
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

// What limits a rate when none of rxd's own limits does.
const (
	LimitSender    rxd.Limit = "sender"     // its CPU, or the test's window
	LimitRoundTrip rxd.Limit = "round_trip" // the test waits for each answer
)

// minLimitShare is the part of the time below which a limit explains nothing.
const minLimitShare = 0.2

// Limit returns what held data back for longest in a span of time, and for what
// share of it. If nothing did to speak of, it returns LimitSender and zero.
func (c Counters) Limit(span time.Duration) (limit rxd.Limit, share float64) {
	limit = LimitSender
	for _, l := range []struct {
		limit rxd.Limit
		time  time.Duration
	}{
		{rxd.LimitWindow, c.Limited.Window}, {rxd.LimitCredit, c.Limited.Credit},
		{rxd.LimitReceiver, c.Limited.Receiver}, {rxd.LimitSocket, c.Limited.Socket},
	} {
		if s := min(1, float64(l.time)/float64(max(span, 1))); s >= minLimitShare && s > share {
			limit, share = l.limit, s
		}
	}
	return limit, share
}

// A Report is what a client knows of both ends since it opened.
type Report struct {
	Client Counters
	Server *Counters // over the tests that ended in order; nil if none has
	Link   udpx.LinkInfo
	Extra  map[string]uint64 // the link's own counters
	Paths  []rxd.PathStats   // as they last were
}

// Total returns the counters of both ends together.
func (r Report) Total() Counters {
	if r.Server == nil {
		return r.Client.Plus(Counters{})
	}
	return r.Client.Plus(*r.Server)
}
