package main

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

const (
	// lossyShare is the loss from which a link stands out. One lost ping among
	// the default hundred stays just below it.
	lossyShare = 0.01
	// A link is slow if its round trip is slowFactor times the typical one, and
	// also slowMargin longer. Smaller differences come from the hosts' schedulers.
	slowFactor, slowMargin = 3, time.Millisecond
)

// A linkState grades the link from one host to another. Worse states are larger.
type linkState uint8

const (
	linkToSelf linkState = iota
	linkGood
	linkUntested
	linkSlow
	linkLossy
	linkDown
)

func (s linkState) String() string {
	return [...]string{"self", "good", "untested", "slow", "lossy", "down"}[s]
}

func (s linkState) bad() bool { return s >= linkSlow }

type meshHost struct {
	name    string
	server  netip.AddrPort
	version string
	err     error // why it did not test all the others
	silent  bool  // nothing came from it
}

// A matrix has the result of a mesh.
type matrix struct {
	hosts   []meshHost
	links   [][]*diag.MeshLink // by sender and receiver; nil if untested
	typical time.Duration      // the median of the links' round trips
}

// newMatrix takes a row for each of the hosts that have no error yet.
func newMatrix(hosts []meshHost, rows []diag.MeshRow) *matrix {
	m := &matrix{hosts: hosts, links: make([][]*diag.MeshLink, len(hosts))}
	var hostOfRow []int
	for i, h := range hosts {
		m.links[i] = make([]*diag.MeshLink, len(hosts))
		if h.err == nil {
			hostOfRow = append(hostOfRow, i)
		}
	}
	var times []time.Duration
	for r, row := range rows {
		from := hostOfRow[r]
		h := &m.hosts[from]
		h.version, h.err, h.silent = row.Version, row.Err, row.Silent
		for c, link := range row.Links {
			m.links[from][hostOfRow[c]] = link
			if link != nil && link.Received > 0 {
				times = append(times, link.Median)
			}
		}
	}
	if len(times) > 0 {
		slices.Sort(times)
		// One slow host of three or four is in half the links or more, so the
		// median could be one of its own.
		m.typical = times[(len(times)-1)/2]
		if len(hosts) <= 4 {
			m.typical = times[0]
		}
	}
	return m
}

func (m *matrix) state(from, to int) linkState {
	switch l := m.links[from][to]; {
	case from == to:
		return linkToSelf
	case l == nil:
		return linkUntested
	case l.Error != "" || l.Received == 0:
		return linkDown
	case l.Loss() >= lossyShare:
		return linkLossy
	case m.slow(l):
		return linkSlow
	}
	return linkGood
}

func (m *matrix) slow(l *diag.MeshLink) bool {
	return l.Median > max(slowFactor*m.typical, m.typical+slowMargin)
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
		if h.err != nil {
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
			if m.hosts[a].err != nil || m.hosts[b].err != nil {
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
		explains[i] = h.err != nil || mostlyBad && restMostlyGood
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
