package rxd_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// stockBuffer is the receive buffer that Linux grants a user without privileges.
const stockBuffer = 208 << 10

// newCrowd returns senders that keep one receiver busy, which has the stock buffer
// and reads it only every so often. They have settled when it returns.
func newCrowd(t *testing.T, senders int, faults sim.Faults) *tableRun {
	r := &tableRun{simNet: newSimNet(t), receive: rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, tableMessage)}}
	host := r.NewHost()
	host.RecvBuffer = stockBuffer
	r.receiver = r.openOn(host, rxd.Config{})
	t.Cleanup(func() { r.receiver.Close() })
	for range 256 {
		r.receiver.post(r.receive)
	}
	var readInBursts func()
	readInBursts = func() {
		host.Resume()
		r.After(5*time.Microsecond, host.Pause)
		r.After(500*time.Microsecond, readInBursts)
	}
	readInBursts()
	for i := range senders {
		tableCase{rtt: 20 * time.Microsecond, faults: faults, backLoss: faults.Loss, depth: 16}.addFlow(r)
		t.Cleanup(func() { r.senders[i].Close() })
	}
	r.run(100 * time.Millisecond)
	clear(r.completed)
	return r
}

func (r *tableRun) total() (messages int) {
	for _, n := range r.completed {
		messages += n
	}
	return messages
}

func TestCrowdFitsASmallBufferAndStillSendsTrains(t *testing.T) {
	const duration = 200 * time.Millisecond
	one := newCrowd(t, 1, sim.Faults{})
	one.run(duration)
	for _, senders := range []int{3, 8, 100} {
		t.Run(fmt.Sprint(senders), func(t *testing.T) {
			r := newCrowd(t, senders, sim.Faults{})
			before := r.receiver.Stats()
			r.run(duration)
			after := r.receiver.Stats()
			if dropped := after.Link.RxDropped - before.Link.RxDropped; dropped > 0 {
				t.Errorf("the senders together overflowed the buffer by %d packets", dropped)
			}
			if perAck := (after.BytesReceived - before.BytesReceived) / (after.PacketsSent - before.PacketsSent); perAck < 16<<10 {
				t.Errorf("an ack lets in only %d bytes", perAck)
			}
			if r.total() < one.total()*2/3 {
				t.Errorf("%d messages arrived, against %d from one sender", r.total(), one.total())
			}
			if least := slices.Min(r.completed); least*senders < r.total()/3 {
				t.Errorf("one sender got through only %d of %d messages", least, r.total())
			}
		})
	}
}

func TestTurnsSurviveLossAndDeadSenders(t *testing.T) {
	const senders, dead = 20, 5
	r := newCrowd(t, senders, sim.Faults{Loss: 0.05})
	for i := range dead {
		r.way(i).Loss = 1
	}
	r.run(100 * time.Millisecond)
	clear(r.completed)
	r.run(200 * time.Millisecond)
	if least := slices.Min(r.completed[dead:]); least == 0 || least*senders < r.total()/3 {
		t.Errorf("the senders that live got through %v messages", r.completed[dead:])
	}
}
