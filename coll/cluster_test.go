package coll

import (
	"fmt"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
)

// BenchmarkSimulatedCluster gives the simulated time of an all-reduce by 256 hosts, on the
// network of internal/cmd/cluster, beside the least that such a network allows.
func BenchmarkSimulatedCluster(b *testing.B) {
	const (
		leaves, hosts = 16, 256
		rate, hop     = 10e9, 5 * time.Microsecond
	)
	for _, size := range []int{64, 64 << 10, 1 << 20, 16 << 20} {
		b.Run(fmt.Sprint(size, "B"), func(b *testing.B) {
			w, port := newWorld(b, 1, hosts), sim.Limit{Rate: rate, Queue: 1 << 20}
			fabric := w.NewFabric(sim.Topology{Leaves: leaves, Spines: 16, Delay: hop, Edge: port, Core: port})
			for i, p := range w.procs {
				fabric.Attach(p.Host, i*leaves/hosts)
			}
			data := make([]float32, size/4) // Only the timing matters, so all share these zeros.
			const start = time.Second
			var took time.Duration
			w.runJob(func(p *proc, g *Group) {
				must(b, AllReduce(background, g, Sum, data)) // It opens the sessions.
				p.sleep(start - w.Elapsed())
				must(b, AllReduce(background, g, Sum, data))
				took = w.Elapsed() - start
				must(b, g.Barrier(background))
			})
			// Each host must send nearly twice the data, and hear from another leaf.
			ideal := 2*float64(size)*(hosts-1)/hosts*8/rate + (4 * hop).Seconds()
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(took.Seconds()*1e3, "simulated-ms")
			b.ReportMetric(ideal*1e3, "ideal-ms")
		})
	}
}
