package sim

import (
	"encoding/binary"
	"math"
	"net/netip"
	"time"
)

// A Topology describes a leaf-and-spine network. Each host has a cable to its
// leaf, and each leaf has one to every spine.
type Topology struct {
	Leaves, Spines int
	// Edge is a leaf's port to a host. The host sends at the same rate, from a
	// queue that neither drops nor marks, as it would behind a socket's buffer.
	Edge Limit
	// Core is each port between a leaf and a spine.
	Core Limit
	// Delay is that of each cable, with the switch at its end.
	Delay time.Duration
}

// A Cable is one direction of a connection in a Fabric, with the queue before it.
type Cable struct {
	Bottleneck
	Delay time.Duration
	// Loss is the probability that a datagram vanishes. At 1 the cable is a
	// hole that the switches do not know of.
	Loss float64
	// Carried counts the datagrams that have passed.
	Carried int
}

// A Fabric is a leaf-and-spine network. A leaf chooses a datagram's spine by a
// hash of its addresses and ports, so a flow keeps to one route, and the two
// directions are unrelated.
//
// A datagram between two of its hosts meets the Faults of its path first, and
// then crosses the fabric one queue at a time. DefaultDelay does not apply.
type Fabric struct {
	net      *Network
	topology Topology
	salt     uint64
	up, down [][]Cable // by leaf, and then by spine
	routed   []int     // the spines that the leaves choose among
}

// An attachment is a host's place in a fabric.
type attachment struct {
	fabric  *Fabric
	leaf    int
	out, in Cable
}

// NewFabric adds a leaf-and-spine network that has no hosts yet.
func (n *Network) NewFabric(t Topology) *Fabric {
	f := &Fabric{net: n, topology: t, salt: n.dice.Uint64()}
	toEachSpine := func() []Cable {
		cables := make([]Cable, t.Spines)
		for i := range cables {
			cables[i] = f.newCable(t.Core)
		}
		return cables
	}
	for range t.Leaves {
		f.up = append(f.up, toEachSpine())
		f.down = append(f.down, toEachSpine())
	}
	for spine := range t.Spines {
		f.routed = append(f.routed, spine)
	}
	return f
}

func (f *Fabric) newCable(l Limit) Cable {
	return Cable{Bottleneck: Bottleneck{Limit: l}, Delay: f.topology.Delay}
}

// Attach connects a host to a leaf.
func (f *Fabric) Attach(h *Host, leaf int) {
	if f.net.attachments == nil {
		f.net.attachments = make(map[*Host]*attachment)
	}
	edge := f.topology.Edge
	f.net.attachments[h] = &attachment{
		fabric: f, leaf: leaf,
		out: f.newCable(Limit{Rate: edge.Rate, Queue: math.MaxInt}),
		in:  f.newCable(edge),
	}
}

// Up returns the cable from a leaf to a spine, for the caller to read or change.
func (f *Fabric) Up(leaf, spine int) *Cable { return &f.up[leaf][spine] }

// Down returns the cable from a spine to a leaf.
func (f *Fabric) Down(spine, leaf int) *Cable { return &f.down[leaf][spine] }

// FailSpine makes a spine drop everything, while the leaves go on choosing it.
func (f *Fabric) FailSpine(spine int) { f.setSpineLoss(spine, 1) }

// RepairSpine undoes FailSpine.
func (f *Fabric) RepairSpine(spine int) { f.setSpineLoss(spine, 0) }

func (f *Fabric) setSpineLoss(spine int, loss float64) {
	for leaf := range f.down {
		f.Down(spine, leaf).Loss = loss
	}
}

// RouteOver has the leaves choose among the given spines from now on, as they
// do once routing has learnt of a failure. Any flow may move.
func (f *Fabric) RouteOver(spines ...int) { f.routed = append(f.routed[:0], spines...) }

// Spine returns the spine that a flow crosses if its hosts are on different leaves.
func (f *Fabric) Spine(from, to netip.AddrPort) int {
	hash := f.salt
	for _, end := range [...]netip.AddrPort{from, to} {
		ip := end.Addr().As16()
		hash = mix(hash ^ binary.BigEndian.Uint64(ip[:8]))
		hash = mix(hash ^ binary.BigEndian.Uint64(ip[8:]))
		hash = mix(hash ^ uint64(end.Port()))
	}
	return f.routed[hash%uint64(len(f.routed))]
}

// mix spreads each bit of x over the result. The factor is 2^64 over the golden ratio.
func mix(x uint64) uint64 {
	const factor = 0x9e3779b97f4a7c15
	x = (x ^ x>>32) * factor
	x = (x ^ x>>29) * factor
	return x ^ x>>32
}

// A journey lists the cables that a packet has yet to cross. A nil one ends it.
type journey [4]*Cable

// journey returns the way between two hosts, which is empty unless they share a fabric.
func (n *Network) journey(src, dst *Host, d *Datagram) journey {
	from, to := n.attachments[src], n.attachments[dst]
	switch {
	case from == nil || to == nil || from == to || from.fabric != to.fabric:
		return journey{}
	case from.leaf == to.leaf:
		return journey{&from.out, &to.in}
	}
	f := from.fabric
	spine := f.Spine(d.From, d.To)
	return journey{&from.out, f.Up(from.leaf, spine), f.Down(spine, to.leaf), &to.in}
}

func (j *journey) isOver() bool { return j[0] == nil }

// crossCable takes a packet to the far end of its next cable, or drops it.
func (n *Network) crossCable(p *packet) {
	c := p.ahead[0]
	p.ahead = journey{p.ahead[1], p.ahead[2], p.ahead[3]}
	if n.chance(c.Loss) {
		n.Stats.Lost++
		p.free()
		return
	}
	left, mark, ok := c.admit(n.now, wireSize(p.To.Addr(), len(p.Data)))
	if !ok {
		n.Stats.Congested++
		p.free()
		return
	}
	if mark {
		n.mark(&p.ECN)
	}
	c.Carried++
	n.schedule(&p.event, left.Add(c.Delay))
}
