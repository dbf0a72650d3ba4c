package rxd_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

func onEachWire(t *testing.T, f func(t *testing.T, n *simNet, a, b *simNode)) {
	for _, wire := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		t.Run(wire.String(), func(t *testing.T) {
			n := newSimNet(t)
			f(t, n, n.open(rxd.Config{Wire: wire}), n.open(rxd.Config{Wire: wire}))
		})
	}
}

// suspend stops a job of two processes, b a little sooner and a little longer than a.
func (n *simNet) suspend(a, b *simNode, length time.Duration, onWaking func()) {
	b.host.Pause()
	n.Run(10 * time.Millisecond)
	a.host.Pause()
	n.Run(length)
	onWaking()
	a.host.Resume()
	n.Run(10 * time.Millisecond)
	b.host.Resume()
}

func TestSimOwnPauseIsNotThePeersSilence(t *testing.T) {
	for _, length := range []time.Duration{simTimeout - 15*time.Millisecond, 11 * time.Second, time.Hour} {
		for _, posts := range []int{0, 1} {
			t.Run(fmt.Sprint(length, " and ", posts, " posts"), func(t *testing.T) {
				onEachWire(t, func(_ *testing.T, n *simNet, a, b *simNode) {
					n.Faults.Limit.Rate = 1e9
					a.delivers(b, 1)
					a.send(b, simBytes()[:1<<20])
					b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
					n.Run(time.Millisecond)
					n.suspend(a, b, length, func() {
						for range posts { // A call may come before the first poll.
							a.send(b, nil)
						}
					})
					a.succeeds(1 + posts)
					b.succeeds(1)
				})
			})
		}
	}
}

func TestSimSessionDoesNotLapseInOwnPause(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	message := simBytes()[:1<<20]
	a.send(b, message)
	n.Run(time.Second)
	n.suspend(b, a, time.Hour, func() {})
	b.receives(message)
	a.succeeds(1)
}

func TestSimEndpointThatSeldomRunsStillGivesUp(t *testing.T) {
	onEachWire(t, func(t *testing.T, n *simNet, a, b *simNode) {
		a.delivers(b, 1)
		b.crash()
		a.send(b, nil)
		for range 10 {
			a.host.Pause()
			n.Run(2 * simTimeout)
			a.host.Resume()
			n.Run(time.Millisecond)
		}
		if len(a.ready) == 0 {
			t.Fatal("the send is still pending")
		}
		wantErrorSaying(t, a.next().Err, rxd.ErrUnreachable)
	})
}
