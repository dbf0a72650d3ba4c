package sim_test

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/udpx"
)

// A datagram of node.send takes 1 µs at this rate.
var port = sim.Limit{Rate: 8e9}

// newFabric returns a network of four spines, with a node on each of the given leaves.
func newFabric(t *testing.T, edge sim.Limit, leaves ...int) (*sim.Network, *sim.Fabric, []*node) {
	n := sim.New(1)
	f := n.NewFabric(sim.Topology{Leaves: 3, Spines: 4, Edge: edge, Core: port, Delay: 2 * µs})
	var nodes []*node
	for _, leaf := range leaves {
		h := n.NewHost()
		f.Attach(h, leaf)
		nodes = append(nodes, open(t, h, udpx.LinkConfig{}))
	}
	n.Run(0)
	return n, f, nodes
}

func TestFabricChargesForEachCable(t *testing.T) {
	for leaf, cables := range []time.Duration{2, 4} {
		n, _, nodes := newFabric(t, port, 0, leaf)
		nodes[0].send(nodes[1].addr, 1, 2)
		n.Run(time.Second)
		got, first := nodes[1].got, cables*3*µs
		if len(got) != 2 || got[0].at != first || got[1].at != first+µs {
			t.Errorf("over %d cables came %+v, want one at %v and one 1 µs later", int(cables), got, first)
		}
	}
}

func TestFabricQueuesAtTheReceiversPortAndNotAtTheSender(t *testing.T) {
	shallow := sim.Limit{Rate: port.Rate, Queue: 10_000, MarkAbove: 5000}
	n, _, nodes := newFabric(t, shallow, 0, 0, 0)
	nodes[0].send(nodes[2].addr, 1, 100)
	n.Run(time.Second)
	if len(nodes[2].got) != 100 || n.Stats.Marked != 0 {
		t.Errorf("one sender: %d arrivals, %+v", len(nodes[2].got), n.Stats)
	}
	nodes[0].send(nodes[2].addr, 1, 100)
	nodes[1].send(nodes[2].addr, 1, 100)
	n.Run(time.Second)
	if s := n.Stats; s.Congested < 85 || s.Congested > 95 || s.Marked == 0 || len(nodes[2].got)+s.Congested != s.Sent {
		t.Errorf("two senders: %+v, want about 90 dropped and some marked", s)
	}
}

func TestFabricSpreadsFlowsByTheirPorts(t *testing.T) {
	_, f, nodes := newFabric(t, port, 0, 1)
	var flows [4][4]int // by the spine out, and the spine back
	for p := range uint16(1600) {
		from := netip.AddrPortFrom(nodes[0].addr.Addr(), 40000+p)
		flows[f.Spine(from, nodes[1].addr)][f.Spine(nodes[1].addr, from)]++
	}
	for _, row := range flows {
		if slices.Min(row[:]) < 60 || slices.Max(row[:]) > 140 {
			t.Fatalf("flows by spine are %v, want about 100 each", flows)
		}
	}
}

func TestFabricFailures(t *testing.T) {
	n, f, nodes := newFabric(t, port, 0, 1)
	a, b := nodes[0], nodes[1]
	out, back := f.Spine(a.addr, b.addr), f.Spine(b.addr, a.addr)
	want := func(why string, wantOut, wantBack bool) {
		t.Helper()
		a.got, b.got = nil, nil
		a.send(b.addr, 1, 1)
		b.send(a.addr, 1, 1)
		n.Run(time.Second)
		if len(b.got) == 1 != wantOut || len(a.got) == 1 != wantBack {
			t.Errorf("%s: %d came through and %d came back", why, len(b.got), len(a.got))
		}
	}
	want("all is well", true, true)
	f.Up(0, out).Loss = 1
	want("one direction is cut", false, true)
	f.Up(0, out).Loss = 0
	f.Down(back, 0).Loss = 1
	want("the other is cut", true, false)
}
