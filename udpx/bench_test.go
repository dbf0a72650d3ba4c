package udpx_test

import (
	"testing"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/udpx"
)

// The benchmarks run both ends on one goroutine, so they measure CPU time alone.

func BenchmarkEmptyPoll(b *testing.B) {
	l := linktest.Open(b, udpx.Sockets{}, linktest.On("127.0.0.1"))
	var pkts [32]udpx.Packet
	for b.Loop() {
		_, _ = l.Recv(pkts[:])
	}
}

func BenchmarkLink(b *testing.B) {
	for _, c := range []struct {
		name         string
		size, trains int
	}{{"64B", 64, 0}, {"256KB", 1472, 4}} {
		b.Run(c.name, func(b *testing.B) {
			from := linktest.Open(b, udpx.Sockets{}, linktest.On("127.0.0.1"))
			to := linktest.Open(b, udpx.Sockets{}, linktest.On("127.0.0.1"))
			route, data := linktest.To(to), make([]byte, max(c.size, c.trains*44*c.size))
			var pkts [32]udpx.Packet
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				linktest.Queue(from, route, data, c.size, udpx.Train{ECN: udpx.ECT0})
				from.Flush(nil)
				for n := 1; n > 0; {
					n, _ = to.Recv(pkts[:])
					for _, p := range pkts[:n] {
						copy(data, p.Data)
					}
				}
			}
		})
	}
}
