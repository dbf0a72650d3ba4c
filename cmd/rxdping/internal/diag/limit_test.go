package diag

import (
	"cmp"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

const ms = time.Millisecond

func TestLimit(t *testing.T) {
	for name, c := range map[string]struct {
		evidence
		want  rxd.Limit
		share float64
	}{
		"nothing":                     {evidence{}, LimitSender, 0},
		"too brief":                   {evidence{Counters: Counters{Limited: rxd.Limited{Socket: 5 * ms}}}, LimitSender, 0},
		"the longest":                 {evidence{Counters: Counters{Limited: rxd.Limited{Window: 30 * ms, Receiver: 50 * ms}}}, rxd.LimitReceiver, 0.5},
		"two senders":                 {evidence{senders: 1, Counters: Counters{Limited: rxd.Limited{Credit: 100 * ms}}}, rxd.LimitCredit, 0.5},
		"the sender is not known":     {evidence{senders: -1}, "", 0},
		"an outage":                   {evidence{outage: 30 * ms, Counters: Counters{Limited: rxd.Limited{Window: 100 * ms}}}, LimitOutage, 0.3},
		"a brief outage":              {evidence{outage: 15 * ms, Counters: Counters{Limited: rxd.Limited{Window: 25 * ms}}}, LimitSender, 0},
		"bursts at a bit rate":        {evidence{atBitRate: true, Counters: Counters{Limited: rxd.Limited{Window: 50 * ms}}}, LimitBitRate, 0},
		"a policer":                   {evidence{datagrams: datagramTotals{Passed: 100, Received: 50}}, LimitNetwork, 0},
		"a full socket":               {evidence{datagrams: datagramTotals{Passed: 100, Received: 50, SocketDrops: 1}}, rxd.LimitReceiver, 0},
		"light loss":                  {evidence{datagrams: datagramTotals{Passed: 100, Received: 98}}, LimitSender, 0},
		"a queue":                     {evidence{datagrams: datagramTotals{WindowFull: 90 * ms, RoundTrips: 10, InQueues: 8}}, LimitNetwork, 0.9},
		"a slow reader":               {evidence{datagrams: datagramTotals{WindowFull: 90 * ms, RoundTrips: 10, InServer: 8}}, rxd.LimitReceiver, 0.9},
		"a long path":                 {evidence{datagrams: datagramTotals{WindowFull: 90 * ms, RoundTrips: 100, InQueues: 1}}, LimitRoundTrip, 0.9},
		"one datagram":                {evidence{datagrams: datagramTotals{Passed: 1, Received: 1, WindowFull: 90 * ms, RoundTrips: 10, InServer: 8}}, "", 0},
		"one of two lost":             {evidence{datagrams: datagramTotals{Passed: 2, Received: 1}}, "", 0},
		"a few packets":               {evidence{Counters: Counters{Sent: 3}}, "", 0},
		"a moment":                    {evidence{elapsed: ms, Counters: Counters{Limited: rxd.Limited{Receiver: ms}}}, "", 0},
		"a few packets and an outage": {evidence{outage: 30 * ms, Counters: Counters{Sent: 3}}, LimitOutage, 0.3},
		"an old server":               {evidence{datagrams: datagramTotals{WindowFull: 90 * ms}}, LimitRoundTrip, 0.9},
	} {
		c.elapsed, c.Sent, c.heard = cmp.Or(c.elapsed, 100*ms), cmp.Or(c.Sent, 100), true
		c.senders++ // the table gives those beyond the usual one
		if got := cmp.Or(c.limit(), new(Limit)); got.By != c.want || got.Share != c.share {
			t.Errorf("%s: got %q %v, want %q %v", name, got.By, got.Share, c.want, c.share)
		}
	}
}

func TestOutageClock(t *testing.T) {
	for name, c := range map[string]struct {
		pause, rtt, tick time.Duration
		silentTicks      int
		want             time.Duration
	}{
		"recovery from a loss":     {0, ms, 20 * ms, 10, 0},
		"an outage":                {0, ms, 20 * ms, 50, time.Second},
		"a long round trip":        {0, 600 * ms, 20 * ms, 50, 0},
		"a slow bit rate":          {time.Second, ms, 20 * ms, 50, 0},
		"this process was stopped": {0, ms, time.Minute, 1, 0},
	} {
		clock := outageClock{pause: c.pause}
		for range c.silentTicks {
			clock.advance(c.tick, pulse{})
		}
		clock.advance(c.tick, pulse{heard: 1, rtt: c.rtt})
		if got := clock.total(); got != c.want {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}
