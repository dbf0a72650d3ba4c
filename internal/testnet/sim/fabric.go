package sim

import (
	"encoding/binary"
	"math"
	"net/netip"
	"slices"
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
}

// A Fabric is a leaf-and-spine network. A leaf chooses a datagram's spine by a
// hash of its addresses and ports, so a flow keeps to one route, and the two
// directions are unrelated.
//
// A datagram between two of its hosts meets the Faults of its path first, and
// then crosses the fabric one queue at a time. DefaultDelay does not apply.
type Fabric struct {
	topology Topology
	salt     uint64
	up, down []Cable // by leaf, and then by spine
}

// An attachment is a host's place in a fabric.
type attachment struct {
	fabric  *Fabric
	leaf    int
	out, in Cable
}

// NewFabric adds a leaf-and-spine network that has no hosts yet.
func (n *Network) NewFabric(t Topology) *Fabric {
	core := slices.Repeat([]Cable{t.cable(t.Core)}, t.Leaves*t.Spines)
	return &Fabric{topology: t, salt: n.dice.Uint64(), up: core, down: slices.Clone(core)}
}

func (t Topology) cable(l Limit) Cable {
	return Cable{Bottleneck: Bottleneck{Limit: l}, Delay: t.Delay}
}

// Attach connects a host to a leaf.
func (f *Fabric) Attach(h *Host, leaf int) {
	t := f.topology
	h.attachment = &attachment{f, leaf, t.cable(Limit{Rate: t.Edge.Rate, Queue: math.MaxInt}), t.cable(t.Edge)}
}

// Up returns the cable from a leaf to a spine, for the caller to read or change.
func (f *Fabric) Up(leaf, spine int) *Cable { return &f.up[leaf*f.topology.Spines+spine] }

// Down returns the cable from a spine to a leaf.
func (f *Fabric) Down(spine, leaf int) *Cable { return &f.down[leaf*f.topology.Spines+spine] }

// Spine returns the spine that a flow crosses if its hosts are on different leaves.
func (f *Fabric) Spine(from, to netip.AddrPort) int {
	hash := f.salt
	for _, end := range [...]netip.AddrPort{from, to} {
		ip := end.Addr().As16()
		hash = mix(hash ^ binary.BigEndian.Uint64(ip[:8]))
		hash = mix(hash ^ binary.BigEndian.Uint64(ip[8:]))
		hash = mix(hash ^ uint64(end.Port()))
	}
	return int(hash % uint64(f.topology.Spines))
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

// journeyTo returns the way to a host, which is empty unless the two share a fabric.
func (h *Host) journeyTo(dst *Host, d *Datagram) journey {
	if dst == nil || dst == h || h.attachment == nil || dst.attachment == nil || h.fabric != dst.fabric {
		return journey{}
	}
	if h.leaf == dst.leaf {
		return journey{&h.out, &dst.in}
	}
	f, spine := h.fabric, h.fabric.Spine(d.From, d.To)
	return journey{&h.out, f.Up(h.leaf, spine), f.Down(spine, dst.leaf), &dst.in}
}

func (j *journey) isOver() bool { return j[0] == nil }

// crossCable takes a packet to the far end of its next cable, or drops it.
func (n *Network) crossCable(p *packet) {
	c := p.ahead[0]
	p.ahead = journey{p.ahead[1], p.ahead[2], p.ahead[3]}
	if !n.chance(c.Loss) {
		if left, ok := n.admit(&c.Bottleneck, &p.Datagram); ok {
			n.schedule(&p.event, left.Add(c.Delay))
			return
		}
	}
	p.free()
}
