package main

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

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

// A result has the times at which transfers ended, and the share of packets resent.
type result struct {
	ideal, median, last time.Duration
	resent              float64
}

// A cluster is a network with an endpoint on each host.
type cluster struct {
	*sim.Network
	fabric    *sim.Fabric
	endpoints []*rxd.Endpoint
	queue     *cq.Queue // of them all
}

const regionKey = 1

// run has one spine drop everything from a quarter of the ideal time on, if failing is set.
func (n network) run(p pattern, paths int, failing bool) (result, error) {
	c, err := n.build(p.size, paths)
	if err != nil {
		return result{}, err
	}
	transfers := p.transfers(len(c.endpoints), c.Rand)
	if _, err := c.complete(transfers, nil); err != nil {
		return result{}, err
	}
	c.Run(100 * time.Millisecond)
	sentBefore, resentBefore := c.packets()
	r := result{ideal: n.ideal(transfers, p.size)}
	if failing {
		c.After(r.ideal/4, func() {
			for leaf := range n.leaves {
				c.fabric.Up(leaf, 0).Loss = 1
			}
		})
	}
	times, err := c.complete(transfers, make([]byte, p.size))
	if err != nil {
		return result{}, err
	}
	sent, resent := c.packets()
	r.median, r.last, r.resent = times[len(times)/2], times[len(times)-1], float64(resent-resentBefore)/float64(sent-sentBefore)
	return r, nil
}

func (n network) build(regionSize, paths int) (*cluster, error) {
	c := &cluster{Network: sim.New(n.seed), queue: cq.New(0)}
	port := sim.Limit{Rate: linkRate, Queue: portQueue}
	c.fabric = c.NewFabric(sim.Topology{Leaves: n.leaves, Spines: n.spines, Delay: hopDelay, Edge: port, Core: port})
	memory := make([]byte, regionSize) // Only the timing matters, so all share it.
	for i := range n.leaves * n.hostsPerLeaf {
		host := c.NewHost()
		c.fabric.Attach(host, i/n.hostsPerLeaf)
		e, err := rxd.Open(rxd.Config{Addr: ":7000", Driver: host, Paths: paths, TxCQ: c.queue, TxDepth: 1 << 20})
		if err != nil {
			return nil, err
		}
		if _, err := e.RegisterKey(memory, rxd.RemoteWrite, regionKey); err != nil {
			return nil, err
		}
		c.endpoints = append(c.endpoints, e)
	}
	return c, nil
}

// complete runs the transfers, and returns after how long each ended, in rising order.
func (c *cluster) complete(transfers []transfer, data []byte) (times []time.Duration, err error) {
	start := c.Now()
	for _, t := range transfers {
		e := c.endpoints[t.from]
		to, err := e.AV().Insert(c.endpoints[t.to].LocalAddr())
		if err != nil {
			return nil, err
		}
		// A region with a chosen key serves only inserted peers.
		if _, err := c.endpoints[t.to].AV().Insert(e.LocalAddr()); err != nil {
			return nil, err
		}
		if _, err := e.Post(rxd.Op{Kind: rxd.OpWrite, Peer: to, Key: regionKey, Buf: data}); err != nil {
			return nil, err
		}
	}
	ready := c.queue.Ready()
	for len(times) < len(transfers) {
		if !c.RunUntil(func() bool { return len(ready) > 0 }, time.Minute) {
			return nil, fmt.Errorf("only %d of %d transfers have ended", len(times), len(transfers))
		}
		var entries [1]cq.Entry
		c.queue.Read(entries[:])
		if entries[0].Err != nil {
			return nil, entries[0].Err
		}
		times = append(times, c.Now().Sub(start))
	}
	return times, nil
}

func (c *cluster) packets() (sent, resent uint64) {
	for _, e := range c.endpoints {
		s := e.Stats()
		sent, resent = sent+s.PacketsSent, resent+s.Retransmits
	}
	return sent, resent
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
