package diag

import (
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// What can set a rate, besides rxd's own limits.
const (
	LimitSender    rxd.Limit = "sender"     // its CPU, or the test's window
	LimitRoundTrip rxd.Limit = "round_trip" // the test waits for the server's answers
	LimitOutage    rxd.Limit = "outage"     // no answer came from the server
	LimitBitRate   rxd.Limit = "bitrate"    // the test asked for no more
	LimitNetwork   rxd.Limit = "network"    // bare datagrams queued or were lost on the way
)

const (
	// minLimitShare is the part of the time, or of the datagrams, below which a
	// limit explains nothing.
	minLimitShare = 0.2
	// bitRateReached is the part of a BitRate that counts as reaching it.
	bitRateReached = 0.9
)

// Evidence is what is known of a span of a stream.
type evidence struct {
	elapsed, outage time.Duration
	heard           bool // whether any packet came from the server
	atBitRate       bool
	senders         int         // how many sessions' times are summed below
	limited         rxd.Limited // empty for bare datagrams
	datagrams       datagramTotals
}

// limit returns what set the rate, and for what share of the time. A wrong
// cause is worse than none, so it returns no limit if the evidence shows none.
func (e evidence) limit() (limit rxd.Limit, share float64) {
	switch outage := shareOf(e.outage, e.elapsed); {
	case outage >= minLimitShare:
		return LimitOutage, outage
	case e.atBitRate:
		return LimitBitRate, 0
	case e.senders == 0 || !e.heard:
		return "", 0
	case e.datagrams.lostShare() >= minLimitShare:
		return e.datagrams.lostTo(), 0
	}
	// A sender that hears nothing fills its window, which rxd counts as
	// congestion control. That time belongs to the outage.
	senders := time.Duration(e.senders)
	limit = LimitSender
	for _, held := range []struct {
		limit rxd.Limit
		time  time.Duration
	}{
		{rxd.LimitWindow, e.limited.Window}, {rxd.LimitCredit, e.limited.Credit},
		{rxd.LimitReceiver, e.limited.Receiver}, {rxd.LimitSocket, e.limited.Socket},
		{e.datagrams.waitedFor(), e.datagrams.windowFull},
	} {
		if s := shareOf(held.time/senders-e.outage, e.elapsed); s >= minLimitShare && s > share {
			limit, share = held.limit, s
		}
	}
	return limit, share
}

func shareOf(part, whole time.Duration) float64 { return min(1, float64(part)/float64(max(whole, 1))) }

// datagramTotals show where a stream of bare datagrams met its bottleneck.
type datagramTotals struct {
	passed, received uint64 // datagrams that have left the network, and those that arrived
	socketDrops      uint64 // at the server
	windowFull       time.Duration
	// These are sums over the queries for which the server could tell its part.
	roundTrips, inServer, inQueues time.Duration
}

func (t datagramTotals) plus(u datagramTotals) datagramTotals {
	return datagramTotals{
		t.passed + u.passed, t.received + u.received, t.socketDrops + u.socketDrops,
		t.windowFull + u.windowFull, t.roundTrips + u.roundTrips, t.inServer + u.inServer, t.inQueues + u.inQueues,
	}
}

func (t datagramTotals) since(u datagramTotals) datagramTotals {
	return datagramTotals{
		t.passed - u.passed, t.received - u.received, t.socketDrops - u.socketDrops,
		t.windowFull - u.windowFull, t.roundTrips - u.roundTrips, t.inServer - u.inServer, t.inQueues - u.inQueues,
	}
}

func (t datagramTotals) lostShare() float64 {
	return float64(t.passed-min(t.passed, t.received)) / float64(max(t.passed, 1))
}

// lostTo returns who dropped the datagrams. The kernel counts a whole train as
// one drop, so the server's drops cannot be subtracted from the loss.
func (t datagramTotals) lostTo() rxd.Limit {
	if t.socketDrops > 0 {
		return rxd.LimitReceiver
	}
	return LimitNetwork
}

// waitedFor returns what kept the window full: the place where the datagrams
// waited longest, if that explains a good part of their round trip.
func (t datagramTotals) waitedFor() rxd.Limit {
	switch {
	case shareOf(max(t.inServer, t.inQueues), t.roundTrips) < minLimitShare:
		return LimitRoundTrip
	case t.inServer > t.inQueues:
		return rxd.LimitReceiver
	}
	return LimitNetwork
}
