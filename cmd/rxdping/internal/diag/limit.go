package diag

import (
	"math"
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

// A Limit is what set a rate.
type Limit struct {
	By    rxd.Limit `json:"limited_by"`
	Share float64   `json:"limited_share,omitempty"` // of the time; zero if it is not timed
	// Signals are what congestion control had to go by, when it is the limit.
	Signals []string `json:"congestion_signals,omitempty"`
}

func limitOf(by rxd.Limit, share float64) *Limit {
	return &Limit{By: by, Share: math.Round(share*100) / 100}
}

// Evidence is what is known of a span of a stream.
type evidence struct {
	elapsed, outage time.Duration
	heard           bool // whether any packet came from the server
	atBitRate       bool
	senders         int // how many of the sessions that sent data are summed below
	Counters
	datagrams datagramTotals
}

// limit returns what set the rate. A wrong cause is worse than none, so it
// returns nil if the evidence shows none.
func (e evidence) limit() *Limit {
	switch outage := shareOf(e.outage, e.elapsed); {
	case outage >= minLimitShare:
		return limitOf(LimitOutage, outage)
	case e.atBitRate:
		return limitOf(LimitBitRate, 0)
	case e.senders == 0 || !e.heard:
		return nil
	case e.datagrams.lostShare() >= minLimitShare:
		return limitOf(e.datagrams.lostTo(), 0)
	}
	// A sender that hears nothing fills its window, which rxd counts as
	// congestion control. That time belongs to the outage.
	senders := time.Duration(e.senders)
	by, share := LimitSender, 0.0
	for _, held := range []struct {
		limit rxd.Limit
		time  time.Duration
	}{
		{rxd.LimitWindow, e.Limited.Window}, {rxd.LimitCredit, e.Limited.Credit},
		{rxd.LimitReceiver, e.Limited.Receiver}, {rxd.LimitSocket, e.Limited.Socket},
		{e.datagrams.waitedFor(), e.datagrams.windowFull},
	} {
		if s := shareOf(held.time/senders-e.outage, e.elapsed); s >= minLimitShare && s > share {
			by, share = held.limit, s
		}
	}
	limit := limitOf(by, share)
	if by == rxd.LimitWindow && e.ECNMarks > 0 {
		limit.Signals = append(limit.Signals, "ecn")
	}
	if by == rxd.LimitWindow && e.Lost() > 0 {
		limit.Signals = append(limit.Signals, "loss")
	}
	return limit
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

func (t datagramTotals) plus(sign int, u datagramTotals) datagramTotals {
	k, d := uint64(sign), time.Duration(sign)
	return datagramTotals{
		t.passed + k*u.passed, t.received + k*u.received, t.socketDrops + k*u.socketDrops,
		t.windowFull + d*u.windowFull, t.roundTrips + d*u.roundTrips, t.inServer + d*u.inServer, t.inQueues + d*u.inQueues,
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
