package rxd_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// scriptedEntries runs the random operations that a seed decides, lets each
// batch settle, and returns every entry and every count that Cancel gave.
func scriptedEntries(t *testing.T, seed uint64, expressOff bool) (log []string) {
	n := &simNet{Network: sim.New(1), t: t}
	open := func() *simNode {
		host := n.NewHost()
		host.NoExpress = expressOff
		e, err := rxd.Open(rxd.Config{Addr: ":7000", Driver: host})
		if err != nil {
			t.Fatal(err)
		}
		return &simNode{e, n, host, e.RxCQ().Ready()}
	}
	b, senders := open(), []*simNode{open(), open()}
	settle := func() {
		n.Run(10 * time.Millisecond)
		for _, e := range append(senders, b) {
			// Entries of different operations come in no promised order.
			entries := e.poll()
			slices.SortStableFunc(entries, func(x, y cq.Entry) int { return cmp.Compare(x.ID, y.ID) })
			for _, entry := range entries {
				log = append(log, fmt.Sprintf("%v: %+v", e.LocalAddr(), entry))
			}
		}
	}
	r, id := sim.New(seed).Rand, uint64(0)
	for range 150 {
		a := senders[r.IntN(2)]
		ops := make([]rxd.Op, 1+r.IntN(12))
		like := rxd.Op{Flags: rxd.Tagged * rxd.Flags(r.IntN(2))}
		size := []int{0, 8, 130}[r.IntN(3)]
		for i := range ops {
			id++
			ops[i] = like
			ops[i].ID, ops[i].Context = id, int(id)
			if like.Flags == rxd.Tagged {
				ops[i].Tag = r.Uint64N(2)
			}
		}
		switch r.IntN(5) {
		case 0, 1:
			for i := range ops {
				ops[i].Kind, ops[i].Peer, ops[i].Buf = rxd.OpSend, a.handle(b), simBytes()[ops[i].ID:][:size]
			}
			a.post(ops...)
			if r.IntN(4) == 0 {
				log = append(log, fmt.Sprint("cancelled sends: ", a.Cancel(id)))
			}
		case 2, 3:
			from := []av.Addr{av.Any, b.handle(a)}[r.IntN(2)]
			for i := range ops {
				ops[i].Kind, ops[i].Peer, ops[i].Buf = rxd.OpRecv, from, make([]byte, 130-r.IntN(20)/19)
			}
			b.post(ops...)
		default:
			log = append(log, fmt.Sprint("cancelled receives: ", b.Cancel(id-r.Uint64N(30))))
		}
		settle()
	}
	senders[0].Close()
	settle()
	b.Close()
	settle()
	return log
}

func TestSimExpressChangesNoEntry(t *testing.T) {
	for seed := range uint64(10) {
		got, want := scriptedEntries(t, seed, false), scriptedEntries(t, seed, true)
		if len(got) != len(want) {
			t.Errorf("seed %d: %d results with express, and %d without", seed, len(got), len(want))
		}
		for i := range min(len(got), len(want)) {
			if got[i] != want[i] {
				t.Fatalf("seed %d, result %d:\nwith express %s\nwithout      %s", seed, i, got[i], want[i])
			}
		}
	}
}
