package rxd_test

import (
	"testing"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// BenchmarkRoundTrip has one goroutine play both ends of a polled 64-byte round trip on
// loopback. No poll is then empty, so callgrind counts only the work.
// docs/performance.md has the commands.
func BenchmarkRoundTrip(b *testing.B) {
	var ends [2]*rxd.Endpoint
	for i := range ends {
		e, err := rxd.Open(rxd.Config{Addr: "127.0.0.1:0", ManualProgress: true})
		if err != nil {
			b.Fatal(err)
		}
		defer e.Close()
		ends[i] = e
	}
	var peers [2]av.Addr
	for i, e := range ends {
		peer, err := e.AV().Insert(ends[1-i].LocalAddr())
		if err != nil {
			b.Fatal(err)
		}
		peers[i] = peer
	}
	message, entries := make([]byte, 64), make([]cq.Entry, 1)
	receive := rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, len(message))}
	for b.Loop() {
		for i, from := range ends {
			to := ends[1-i]
			if _, err := to.Post(receive); err != nil {
				b.Fatal(err)
			}
			if err := from.Inject(peers[i], message); err != nil {
				b.Fatal(err)
			}
			for to.RxCQ().Read(entries) == 0 {
				from.RxCQ().Read(entries)
			}
			if err := entries[0].Err; err != nil {
				b.Fatal(err)
			}
		}
	}
}
