package libfabric_test

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// beyondBudget is too large to wait for its receive, or to be kept without it.
const beyondBudget = 1 << 20

func pairWithoutRoom(t *testing.T, d dialect) (a, b *node) {
	w := newWorld(t, 1, d)
	w.Faults.Limit.Rate = 1e9
	a, b = w.pair(rxd.Config{MaxUnexpected: 1, MaxMessage: 1000})
	exchangeSmall(a, b)
	return a, b
}

func exchangeSmall(a, b *node) {
	a.want(a.post(rxd.Op{Kind: rxd.OpSend, Buf: []byte("small")}), nil)
	rxdtest.Same(a.w.t, b.want(b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}), nil).Buf, []byte("small"))
}

// sendToCancelledReceive cancels a receive while its message arrives, and returns the send's ID.
func sendToCancelledReceive(a, b *node, tag uint64) uint64 {
	recv := b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, Buf: make([]byte, beyondBudget)})
	send := a.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tag, Buf: rxdtest.Pattern(int(tag), beyondBudget)})
	before := b.Stats().BytesReceived
	a.w.RunUntil(func() bool { return b.Stats().BytesReceived > before+beyondBudget/4 }, time.Second)
	b.Cancel(recv)
	b.want(recv, rxd.ErrCanceled)
	return send
}

func TestCancelledReceiveLosesNothingInSilence(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		a, b := pairWithoutRoom(t, d)
		a.want(sendToCancelledReceive(a, b, 1), nil)

		// Only one message may pass the limit.
		second := sendToCancelledReceive(a, b, 2)
		if d == extended {
			a.want(second, rxd.ErrTruncated)
			exchangeSmall(a, b)
		}
		a.w.Run(time.Second)
		if a.ended(second) && a.done[second].Err == nil {
			t.Error("the send of a message that was dropped has succeeded")
		}
		first := b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: 1, Buf: make([]byte, beyondBudget)})
		rxdtest.Same(t, b.want(first, nil).Buf, rxdtest.Pattern(1, beyondBudget))
	})
}

func TestSendFailsIfThePeerNeverHeldAllOfIt(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		a, b := pairWithoutRoom(t, d)
		want := map[dialect]error{extended: rxd.ErrTruncated}[d] // libfabric cannot be told.
		for _, room := range []int{0, 1000, beyondBudget - 1} {
			recv := b.post(rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, room)})
			a.want(a.post(rxd.Op{Kind: rxd.OpSend, Buf: make([]byte, beyondBudget)}), want)
			b.want(recv, rxd.ErrTruncated)
			exchangeSmall(a, b)
		}
	})
}
