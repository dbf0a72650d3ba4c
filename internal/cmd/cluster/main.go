// Cluster simulates hosts on a leaf-and-spine network, and prints how long three
// patterns of traffic take beside the least that the links allow.
package main

import (
	"fmt"
	"log"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

func main() {
	n := network{leaves: 16, hostsPerLeaf: 16, spines: 16, seed: 1}
	fmt.Println("pattern      paths  a spine fails  ideal ms  median ms  last ms")
	for _, p := range patterns {
		for _, failing := range []bool{false, true} {
			for _, paths := range []int{1, 4} {
				r := n.run(p, paths, failing)
				fmt.Printf("%-12s %5d %14t %9.1f %10.1f %8.1f\n", p.name, paths, failing, 1e3*r.ideal.Seconds(), 1e3*r.median.Seconds(), 1e3*r.last.Seconds())
			}
		}
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// Every link has this rate, and every switch port this queue.
const (
	linkRate  = 10e9
	portQueue = 1 << 20
	hopDelay  = 5 * time.Microsecond
)

// A network has as many hosts as its leaves have together.
type network struct {
	leaves, hostsPerLeaf, spines int
	seed                         uint64
}

// A transfer is one write.
type transfer struct{ from, to int }

// A pattern is transfers of one size that all begin together, on sessions that are open.
type pattern struct {
	name      string
	size      int
	transfers func(hosts int, random *rand.Rand) []transfer
}

var patterns = []pattern{
	{"permutation", 16 << 20, func(hosts int, random *rand.Rand) (all []transfer) {
		order := random.Perm(hosts)
		for i, from := range order {
			all = append(all, transfer{from, order[(i+1)%hosts]})
		}
		return all
	}},
	{"all-to-all", 32 << 10, func(hosts int, _ *rand.Rand) (all []transfer) {
		for step := 1; step < hosts; step++ {
			for from := range hosts {
				all = append(all, transfer{from, (from + step) % hosts})
			}
		}
		return all
	}},
	{"all-to-one", 256 << 10, func(hosts int, _ *rand.Rand) (all []transfer) {
		for from := 1; from < hosts; from++ {
			all = append(all, transfer{from, 0})
		}
		return all
	}},
}

// A result has the times at which transfers ended.
type result struct {
	ideal, median, last time.Duration
}

const regionKey = 1

// run has one spine drop everything from a quarter of the ideal time on, if failing is set.
func (n network) run(p pattern, paths int, failing bool) result {
	world, queue := sim.New(n.seed), cq.New(0)
	port := sim.Limit{Rate: linkRate, Queue: portQueue}
	fabric := world.NewFabric(sim.Topology{Leaves: n.leaves, Spines: n.spines, Delay: hopDelay, Edge: port, Core: port})
	memory := make([]byte, p.size) // Only the timing matters, so all share it.
	endpoints := make([]*rxd.Endpoint, n.leaves*n.hostsPerLeaf)
	for i := range endpoints {
		host := world.NewHost()
		fabric.Attach(host, i/n.hostsPerLeaf)
		endpoints[i] = must(rxd.Open(rxd.Config{Addr: ":7000", Driver: host, Paths: paths, TxCQ: queue, TxDepth: 1 << 20}))
		must(endpoints[i].RegisterKey(memory, rxd.RemoteWrite, regionKey))
	}
	transfers := p.transfers(len(endpoints), world.Rand)
	write := func(data []byte) []time.Duration {
		for _, t := range transfers {
			from, to := endpoints[t.from], endpoints[t.to]
			peer := must(from.AV().Insert(to.LocalAddr()))
			must(to.AV().Insert(from.LocalAddr())) // A region with a chosen key serves only inserted peers.
			must(from.Post(rxd.Op{Kind: rxd.OpWrite, Peer: peer, Key: regionKey, Buf: data}))
		}
		return await(world, queue, len(transfers))
	}

	write(nil) // It opens the sessions.
	world.Run(100 * time.Millisecond)
	ideal := n.ideal(transfers, p.size)
	if failing {
		world.After(ideal/4, func() {
			for leaf := range n.leaves {
				fabric.Up(leaf, 0).Loss = 1
			}
		})
	}
	times := write(make([]byte, p.size))
	return result{ideal: ideal, median: times[len(times)/2], last: times[len(times)-1]}
}

// await returns after how long each of so many transfers ended, in rising order.
func await(world *sim.Network, queue *cq.Queue, count int) (times []time.Duration) {
	start, ready := world.Now(), queue.Ready()
	for entry := make([]cq.Entry, 1); len(times) < count; {
		if !world.RunUntil(func() bool { return len(ready) > 0 }, time.Minute) {
			log.Fatalf("only %d of %d transfers have ended", len(times), count)
		}
		queue.Read(entry)
		if err := entry[0].Err; err != nil {
			log.Fatal(err)
		}
		times = append(times, world.Now().Sub(start))
	}
	return times
}

// ideal returns how long the busiest host, or a leaf that uses all its spines
// evenly, needs for the payload alone.
func (n network) ideal(transfers []transfer, size int) time.Duration {
	type link struct {
		host, leaf int
		inbound    bool
	}
	load := make(map[link]float64)
	for _, t := range transfers {
		load[link{host: t.from + 1}]++
		load[link{host: t.to + 1, inbound: true}]++
		if from, to := t.from/n.hostsPerLeaf, t.to/n.hostsPerLeaf; from != to {
			load[link{leaf: from}] += 1 / float64(n.spines)
			load[link{leaf: to, inbound: true}] += 1 / float64(n.spines)
		}
	}
	busiest := slices.Max(slices.Collect(maps.Values(load)))
	return time.Duration(busiest * float64(size) * 8 / linkRate * float64(time.Second))
}
