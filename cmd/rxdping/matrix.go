package main

import (
	"cmp"
	"slices"
	"time"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	// lossyShare is the loss from which a link stands out. One lost ping among
	// the default hundred stays just below it.
	lossyShare = 0.01
	// A link is slow if its round trip is slowFactor times the typical one, and
	// also slowMargin longer. Smaller differences come from the hosts' schedulers.
	slowFactor, slowMargin = 3, time.Millisecond
	// The same goes for a write, which takes much more of the hosts' CPUs.
	slowWriteMargin = 5 * time.Millisecond
	// A link's packets are small if they lack more than the longer header of IPv6
	// and the precision of rxd's search explain.
	smallMargin = 40
)

// A linkState grades the link from one host to another. Worse states are larger.
type linkState uint8

const (
	linkToSelf linkState = iota
	linkGood
	linkUntested
	linkSlow
	linkSmallMTU
	linkLossy
	linkDown
)

func (s linkState) String() string {
	return [...]string{"self", "good", "untested", "slow", "small_mtu", "lossy", "down"}[s]
}

func (s linkState) bad() bool { return s >= linkSlow }

// A matrix has the result of a mesh.
type matrix struct {
	names []string // as they were listed
	hosts []diag.MeshHost

	// These are typical of the links.
	roundTrip, write time.Duration
	payload          int
}

func newMatrix(names []string, hosts []diag.MeshHost) *matrix {
	return &matrix{
		names: names, hosts: hosts,
		roundTrip: typical(hosts, func(l *diag.MeshLink) time.Duration { return l.Median }),
		write:     typical(hosts, func(l *diag.MeshLink) time.Duration { return l.Write }),
		payload:   -typical(hosts, func(l *diag.MeshLink) int { return -l.MaxPayload }),
	}
}

// typical returns the median of a figure that is better when lower, among the
// links that have it.
func typical[T int | time.Duration](hosts []diag.MeshHost, figureOf func(*diag.MeshLink) T) T {
	var figures []T
	for _, h := range hosts {
		for _, l := range h.Links {
			if l != nil && figureOf(l) != 0 {
				figures = append(figures, figureOf(l))
			}
		}
	}
	slices.Sort(figures)
	switch {
	case len(figures) == 0:
		return 0
	case len(hosts) <= 4: // One bad host is in half the links or more, so the median could be one of its own.
		return figures[0]
	}
	return figures[(len(figures)-1)/2]
}

func (m *matrix) state(from, to int) linkState {
	switch l := m.hosts[from].Links[to]; {
	case from == to:
		return linkToSelf
	case l == nil:
		return linkUntested
	case l.Error != "" || l.Received == 0:
		return linkDown
	case l.Loss() >= lossyShare:
		return linkLossy
	case m.small(l):
		return linkSmallMTU
	case m.slowPings(l) || m.slowWrites(l):
		return linkSlow
	}
	return linkGood
}

func (m *matrix) slowPings(l *diag.MeshLink) bool {
	return l.Median > max(slowFactor*m.roundTrip, m.roundTrip+slowMargin)
}

// slowWrites also has a bound that owes nothing to other links. A slow link holds up
// the acks of the opposite one, and in a mesh of two hosts there is no third.
func (m *matrix) slowWrites(l *diag.MeshLink) bool {
	byOthers, byItself := max(slowFactor*m.write, m.write+slowWriteMargin), max(time.Second, 100*l.Median)
	return l.Unfinished || l.Write > min(byOthers, byItself)
}

func (m *matrix) small(l *diag.MeshLink) bool {
	return l.MaxPayload > 0 && l.MaxPayload < max(m.payload-smallMargin, wire.BaseMTU)
}

func (m *matrix) count(state linkState) (n int) {
	for from := range m.hosts {
		for to := range m.hosts {
			if m.state(from, to) == state {
				n++
			}
		}
	}
	return n
}

func (m *matrix) tested() int { return len(m.hosts)*(len(m.hosts)-1) - m.count(linkUntested) }

func (m *matrix) failedHosts() (n int) {
	for _, h := range m.hosts {
		if h.Err != nil {
			n++
		}
	}
	return n
}

// A hostPair is the two ends of a link.
type hostPair struct{ from, to int }

// Findings name what is wrong with a mesh in as few items as they can.
type findings struct {
	hosts []int      // those that failed, or whose links are mostly bad
	links []hostPair // the bad ones that those hosts do not explain, the worst first
}

func (m *matrix) findings() (f findings) {
	// pairs counts, for each host, the others with which it has a tested link,
	// and badPairs those with which it has a bad one in either direction.
	pairs, badPairs := make([]int, len(m.hosts)), make([]int, len(m.hosts))
	allPairs, allBad := 0, 0
	for a := range m.hosts {
		for b := range a {
			if m.hosts[a].Err != nil || m.hosts[b].Err != nil {
				continue
			}
			pairs[a], pairs[b], allPairs = pairs[a]+1, pairs[b]+1, allPairs+1
			if m.state(a, b).bad() || m.state(b, a).bad() {
				badPairs[a], badPairs[b], allBad = badPairs[a]+1, badPairs[b]+1, allBad+1
			}
		}
	}
	explains := make([]bool, len(m.hosts))
	for i, h := range m.hosts {
		// If the rest of the mesh is as bad, as when it is split in two, no one host is to blame.
		mostlyBad := badPairs[i] >= 2 && 4*badPairs[i] >= 3*pairs[i]
		restMostlyGood := 2*(allBad-badPairs[i]) < allPairs-pairs[i]
		explains[i] = h.Err != nil || mostlyBad && restMostlyGood
		if explains[i] {
			f.hosts = append(f.hosts, i)
		}
	}
	for from := range m.hosts {
		for to := range m.hosts {
			if m.state(from, to).bad() && !explains[from] && !explains[to] {
				f.links = append(f.links, hostPair{from, to})
			}
		}
	}
	slices.SortStableFunc(f.links, func(a, b hostPair) int { return cmp.Compare(m.state(b.from, b.to), m.state(a.from, a.to)) })
	return f
}
