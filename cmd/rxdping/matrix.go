package main

import (
	"cmp"
	"slices"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	millisecond diag.Micros = 1000
	// lossyShare is the loss from which a link stands out. One lost ping among
	// the default hundred stays just below it.
	lossyShare = 0.01
	// A link is slow if its round trip is slowFactor times the typical one, and
	// also slowMargin longer. Smaller differences come from the hosts' schedulers.
	slowFactor, slowMargin = 3, millisecond
	// The same goes for a write, which takes much more of the hosts' CPUs.
	slowWriteMargin = 5 * millisecond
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

// MarshalText gives the state's name in JSON.
func (s linkState) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

func (s linkState) bad() bool { return s >= linkSlow }

// A matrix has the result of a mesh.
type matrix struct {
	names []string // as they were listed
	rows  []meshRow
	count [linkDown + 1]int // of the links in each state

	// These are typical of the links.
	roundTrip, write diag.Micros
	payload          int

	// These name what is wrong in as few items as they can.
	badHosts []int      // those that failed, or whose links are mostly bad
	badLinks []meshCell // those that the bad hosts do not explain, the worst first
}

// A meshRow has the links from one host.
type meshRow struct {
	hostRow
	Links []meshCell `json:"links"`
}

type meshCell struct {
	To                string    `json:"to"`
	State             linkState `json:"state"`
	*diag.LinkFigures           // nil unless it was tested
	from, to          int
	unfinished        bool
}

func newMatrix(names []string, hosts []diag.MeshHost) *matrix {
	m := &matrix{
		names:     names,
		roundTrip: typical(hosts, func(l *diag.MeshLink) diag.Micros { return l.Median }),
		write:     typical(hosts, func(l *diag.MeshLink) diag.Micros { return l.Write }),
		payload:   -typical(hosts, func(l *diag.MeshLink) int { return -l.MaxPayload }),
	}
	for from, h := range hosts {
		row := meshRow{hostRow: hostRow{names[from], h.Addr, h.Version, diag.ErrorText(h.Err), h.Silent}}
		for to, l := range h.Links {
			cell := meshCell{To: names[to], State: linkUntested, from: from, to: to}
			if from == to {
				cell.State = linkToSelf
			} else if l != nil {
				cell.State, cell.LinkFigures, cell.unfinished = m.grade(l), &l.LinkFigures, l.Unfinished
			}
			m.count[cell.State]++
			row.Links = append(row.Links, cell)
		}
		m.rows = append(m.rows, row)
	}
	m.blame()
	return m
}

// typical returns the median of a figure that is better when lower, among the
// links that have it.
func typical[T int | diag.Micros](hosts []diag.MeshHost, figureOf func(*diag.MeshLink) T) T {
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

func (m *matrix) grade(l *diag.MeshLink) linkState {
	// A write also has a bound that owes nothing to other links. A slow link holds up
	// the acks of the opposite one, and in a mesh of two hosts there is no third.
	byOthers, byItself := max(slowFactor*m.write, m.write+slowWriteMargin), max(1000*millisecond, 100*l.Median)
	switch {
	case l.Error != "" || l.Received == 0:
		return linkDown
	case l.Loss >= lossyShare:
		return linkLossy
	case l.MaxPayload > 0 && l.MaxPayload < max(m.payload-smallMargin, wire.BaseMTU):
		return linkSmallMTU
	case m.slow(l.Median) || l.Unfinished || l.Write > min(byOthers, byItself):
		return linkSlow
	}
	return linkGood
}

func (m *matrix) slow(roundTrip diag.Micros) bool {
	return roundTrip > max(slowFactor*m.roundTrip, m.roundTrip+slowMargin)
}

func (m *matrix) tested() int { return len(m.rows)*(len(m.rows)-1) - m.count[linkUntested] }

// blame finds the bad hosts and links.
func (m *matrix) blame() {
	// badPairs counts, for each host that reported, the others with which it has a bad link in either direction.
	badPairs, allBad, reported := make([]int, len(m.rows)), 0, 0
	for a, row := range m.rows {
		if row.Error != "" {
			continue
		}
		reported++
		for b, other := range m.rows[:a] {
			if other.Error == "" && max(row.Links[b].State, other.Links[a].State).bad() {
				badPairs[a], badPairs[b], allBad = badPairs[a]+1, badPairs[b]+1, allBad+1
			}
		}
	}
	pairs, allPairs := reported-1, reported*(reported-1)/2
	explains := make([]bool, len(m.rows))
	for i, row := range m.rows {
		// If the rest of the mesh is as bad, as when it is split in two, no one host is to blame.
		mostlyBad := badPairs[i] >= 2 && 4*badPairs[i] >= 3*pairs
		restMostlyGood := 2*(allBad-badPairs[i]) < allPairs-pairs
		explains[i] = row.Error != "" || mostlyBad && restMostlyGood
		if explains[i] {
			m.badHosts = append(m.badHosts, i)
		}
	}
	for _, row := range m.rows {
		for _, l := range row.Links {
			if l.State.bad() && !explains[l.from] && !explains[l.to] {
				m.badLinks = append(m.badLinks, l)
			}
		}
	}
	slices.SortStableFunc(m.badLinks, func(a, b meshCell) int { return byState(b, a) })
}

func byState(a, b meshCell) int { return cmp.Compare(a.State, b.State) }
