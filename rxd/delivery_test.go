package rxd_test

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// boundarySizes lie round each size at which the protocol changes its ways.
func boundarySizes() (sizes []int) {
	for _, edge := range []int{1, 128, 1170, 1440, 2880, 4096, 8192, 16384, 64 << 10, 256 << 10} {
		for n := max(0, edge-12); n <= edge+12; n++ {
			sizes = append(sizes, n)
		}
	}
	return append(sizes, 4<<20+1)
}

func TestEverySizeArrivesOnceAndInOrder(t *testing.T) {
	sizes := boundarySizes()
	data := simBytes()
	for _, secret := range [][]byte{nil, data[:rxd.SecretLen]} {
		for _, loss := range []float64{0, 0.01, 0.05, 0.3} {
			t.Run(fmt.Sprintf("sealed=%v/loss=%v", secret != nil, loss), func(t *testing.T) {
				n := sim.New(uint64(1000 * loss))
				n.Faults = sim.Faults{Loss: loss, Duplicate: loss / 3, Reorder: loss / 2}
				open := func() *rxd.Endpoint {
					e, err := rxd.Open(rxd.Config{Driver: n.NewHost(), Secret: secret})
					if err != nil {
						t.Fatal(err)
					}
					t.Cleanup(func() { e.Close() })
					return e
				}
				a, b := open(), open()
				to, _ := a.AV().Insert(b.LocalAddr())
				for i, size := range sizes {
					if _, err := a.Post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: data[i:][:size]}); err != nil {
						t.Fatal(err)
					}
					if _, err := b.Post(rxd.Op{Kind: rxd.OpRecv, ID: uint64(i), Buf: make([]byte, size+1)}); err != nil {
						t.Fatal(err)
					}
				}
				// One more, for a duplicate.
				if _, err := b.Post(rxd.Op{Kind: rxd.OpRecv, ID: uint64(len(sizes)), Flags: rxd.Alloc}); err != nil {
					t.Fatal(err)
				}

				sent, received := 0, 0
				entries := make([]cq.Entry, 64)
				drain := func() bool {
					for _, e := range entries[:a.TxCQ().Read(entries)] {
						sent++
						if e.Err != nil {
							t.Fatal(e.Err)
						}
					}
					for _, e := range entries[:b.RxCQ().Read(entries)] {
						received++
						if e.Err != nil || int(e.ID) >= len(sizes) || !bytes.Equal(e.Buf, data[e.ID:][:sizes[e.ID]]) {
							t.Fatalf("receive %d got the wrong %d bytes (error %v)", e.ID, e.Len, e.Err)
						}
					}
					return sent == len(sizes) && received == len(sizes)
				}
				if !n.RunUntil(drain, time.Minute) {
					t.Fatalf("%d sent and %d received of %d: %+v", sent, received, len(sizes), a.Stats())
				}
				n.Run(time.Second)
				drain()
				if resent := a.Stats().Retransmits + b.Stats().Retransmits; (resent == 0) != (loss == 0) {
					t.Errorf("%d packets were resent at a loss of %v", resent, loss)
				}
			})
		}
	}
}
