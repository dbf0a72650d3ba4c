package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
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
	To             string    `json:"to"`
	State          linkState `json:"state"`
	*diag.MeshLink           // nil unless it was tested
	from, to       int
}

func newMatrix(names []string, hosts []diag.MeshHost) *matrix {
	m := &matrix{
		names:     names,
		roundTrip: typical(hosts, func(l *diag.MeshLink) diag.Micros { return l.Median }),
		write:     typical(hosts, func(l *diag.MeshLink) diag.Micros { return l.Write }),
		payload:   -typical(hosts, func(l *diag.MeshLink) int { return -l.MaxPayload }),
	}
	in, out := make([]diag.Micros, len(hosts)), make([]diag.Micros, len(hosts)) // each host's fastest writes
	for from, h := range hosts {
		for to, l := range h.Links {
			if l != nil && l.Write > 0 {
				out[from], in[to] = min(cmp.Or(out[from], l.Write), l.Write), min(cmp.Or(in[to], l.Write), l.Write)
			}
		}
	}
	for from, h := range hosts {
		row := meshRow{hostRow: hostRow{names[from], h.Addr, h.Version, diag.ErrorText(h.Err), h.Silent}}
		for to, l := range h.Links {
			cell := meshCell{To: names[to], State: linkUntested, MeshLink: l, from: from, to: to}
			if from == to {
				cell.State = linkToSelf
			} else if l != nil {
				cell.State = m.grade(l, in[from] > slowWrite(max(out[from], in[to])))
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

// slowWrite returns the time beyond which a write is slow, compared with another.
func slowWrite(other diag.Micros) diag.Micros { return max(slowFactor*other, other+slowWriteMargin) }

// grade judges a link. HeldUp says that the way into its sender is much the slowest
// part. The acks then queue behind others' writes, so the link's own write tells nothing.
func (m *matrix) grade(l *diag.MeshLink, heldUp bool) linkState {
	// A write also has a bound that owes nothing to other links, which may all be slow.
	most := min(slowWrite(m.write), max(1000*millisecond, 100*l.Median))
	switch {
	case l.Error != "" || l.Received == 0:
		return linkDown
	case l.Loss >= lossyShare:
		return linkLossy
	case l.MaxPayload > 0 && l.MaxPayload < max(m.payload-smallMargin, wire.BaseMTU):
		return linkSmallMTU
	case m.slow(l.Median) || !heldUp && (l.Unfinished || l.Write > most):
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
	slices.SortStableFunc(m.badLinks, func(a, b meshCell) int { return byHarm(b, a) })
}

// byHarm orders links by their state, and then by the figure that is at fault.
func byHarm(a, b meshCell) int {
	switch {
	case a.State != b.State:
	case a.State == linkSlow:
		return cmp.Compare(a.Write+a.Median, b.Write+b.Median)
	case a.State == linkSmallMTU:
		return cmp.Compare(b.MaxPayload, a.MaxPayload)
	case a.State == linkLossy:
		return cmp.Compare(a.Loss, b.Loss)
	}
	return cmp.Compare(a.State, b.State)
}

const (
	// Up to maxFigureHosts, a matrix has room for a figure in each cell.
	maxFigureHosts, figureWidth = 8, 7
	maxMatrixHostWidth          = 20
	// maxFindings is how many bad hosts, and how many bad links, the text lists.
	maxFindings = 20
)

var (
	stateMarks  = [...]string{linkToSelf: `\`, linkGood: ".", linkUntested: "?", linkSlow: "s", linkSmallMTU: "m", linkLossy: "L", linkDown: "X"}
	stateWords  = map[linkState]string{linkToSelf: "-", linkUntested: "?", linkDown: "down*"} // in place of a figure
	stateStyles = map[linkState]style{linkSlow: cyan, linkSmallMTU: cyan, linkLossy: yellow, linkDown: red}
)

func (p *printer) printMatrix(m *matrix) {
	if len(m.rows) <= maxFigureHosts {
		p.printFigures(m, "Median round trip in ms", linkSlow, func(l meshCell) (string, bool) {
			text := fmt.Sprintf("%.5s", fmt.Sprintf("%.3f", l.Median/millisecond))
			return strings.TrimSuffix(text, "."), m.slow(l.Median)
		})
		p.printFigures(m, "Loss in %", linkLossy, func(l meshCell) (string, bool) {
			return strings.TrimSuffix(fmt.Sprintf("%.1f", 100*l.Loss), ".0"), l.State == linkLossy
		})
	} else {
		p.printf("\nFrom row to column:  . good  s slow  m small MTU  L lossy  X down  ? untested\n")
		p.printGrid(m, 1, 10, func(l meshCell) (string, linkState) { return stateMarks[l.State], l.State })
	}
	p.printf("\n")
	p.field("links", "%d tested: %d good, %d slow, %d of small MTU, %d lossy, %d down",
		m.tested(), m.count[linkGood], m.count[linkSlow], m.count[linkSmallMTU], m.count[linkLossy], m.count[linkDown])
	if m.roundTrip > 0 {
		p.field("typically", "round trip %v, 1 MiB in %v, packets of %d bytes", m.roundTrip, m.write, m.payload)
	}
	printFindings(p, "bad host", m.badHosts, m.describeHost)
	printFindings(p, "bad link", m.badLinks, m.describeLink)
}

// printFigures prints one figure for each link. One that stands out has a star, and the colour of the fault.
func (p *printer) printFigures(m *matrix, title string, fault linkState, figureOf func(meshCell) (text string, standsOut bool)) {
	p.printf("\n%s, from row to column; * stands out\n", title)
	p.printGrid(m, figureWidth, 1, func(l meshCell) (string, linkState) {
		if word := stateWords[l.State]; word != "" {
			return word, l.State
		}
		text, standsOut := figureOf(l)
		if standsOut {
			return text + "*", fault
		}
		return text, linkGood
	})
}

// printGrid prints a cell for each link, and numbers every so many columns. If the line is
// too short for that, a cell stands for the worst link to several neighbouring hosts.
func (p *printer) printGrid(m *matrix, width, numberEvery int, cell func(meshCell) (text string, colourOf linkState)) {
	labels, digits := hostLabels(m.names, maxMatrixHostWidth), len(strconv.Itoa(len(m.rows)))
	columns, indent := max(p.columns, decode.Columns), digits+decode.VisibleWidth(labels[0])+2
	perCell := divideUp(len(m.rows), (columns-indent)/width)
	if perCell > 1 {
		p.printf("Each column shows the worst of %d hosts.\n", perCell)
	}
	line := strings.Repeat(" ", indent)
	for to := 0; to < len(m.rows); to += numberEvery * perCell {
		if number := strconv.Itoa(to + 1); len(line+number) <= columns {
			line += fmt.Sprintf("%-*s", numberEvery*width, number)
		}
	}
	p.printf("%s\n", strings.TrimRight(line, " "))
	for from, row := range m.rows {
		line := fmt.Sprintf("%*d %s ", digits, from+1, labels[from])
		for neighbours := range slices.Chunk(row.Links, perCell) {
			text, state := cell(slices.MaxFunc(neighbours, byHarm))
			line += p.paint(stateStyles[state], fmt.Sprintf("%-*s", width, text))
		}
		p.printf("%s\n", strings.TrimRight(line, " "))
	}
}

func printFindings[T any](p *printer, name string, findings []T, describe func(T) string) {
	for _, finding := range findings[:min(len(findings), maxFindings)] {
		p.field(name, "%s", describe(finding))
	}
	if more := len(findings) - maxFindings; more > 0 {
		p.field("", "and %d more, which --json lists", more)
	}
}

func (m *matrix) describeName(host int) string {
	return fmt.Sprintf("%s (%d)", diag.Printable(m.names[host]), host+1)
}

func (m *matrix) describeLink(l meshCell) string {
	from, to := m.describeName(l.from), m.describeName(l.to)
	text := fmt.Sprintf("%s to %s: ", from, to)
	switch {
	case l.State == linkDown && l.Arrived:
		return text + fmt.Sprintf("down: its packets arrive and no answer does, so the block is from %s to %s", to, from)
	case l.State == linkDown:
		return text + "down: " + l.Error
	case l.State == linkSmallMTU:
		return text + fmt.Sprintf("small MTU: its packets came to only %d bytes", l.MaxPayload)
	case l.State == linkSlow && l.Unfinished:
		return text + fmt.Sprint("slow: 1 MiB had not arrived after ", l.Write)
	}
	return text + fmt.Sprintf("%v: round trip %v, 1 MiB in %v, loss %s%%", l.State, l.Median, l.Write, figure(100*l.Loss))
}

func (m *matrix) describeHost(host int) string {
	var in []meshCell
	for _, row := range m.rows {
		if l := row.Links[host]; row.Error == "" && l.MeshLink != nil {
			in = append(in, l)
		}
	}
	// The failure of another host explains the link to it.
	explained := func(l meshCell) bool { return !l.State.bad() || l.to != host && m.rows[l.to].Error != "" }
	testedIn, badIn := len(in), slices.DeleteFunc(in, explained)
	badOut := slices.DeleteFunc(slices.Clone(m.rows[host].Links), explained)
	text := m.describeName(host) + ": "
	switch failure := m.rows[host].Error; {
	case failure != "" && testedIn > 0:
		return text + fmt.Sprintf("%s; %d of %d links to it are bad", failure, len(badIn), testedIn)
	case failure != "":
		return text + failure
	}
	worst := slices.MaxFunc(slices.Concat(badOut, badIn), byHarm)
	return text + fmt.Sprintf("bad links: %d from it and %d to it, such as %s", len(badOut), len(badIn), m.describeLink(worst))
}

type meshJSON struct {
	Typical  diag.Micros   `json:"typical_rtt_us,omitempty"`
	BadHosts []string      `json:"bad_hosts"`
	BadLinks []badLinkJSON `json:"bad_links"`
}

type badLinkJSON struct {
	From  string    `json:"from"`
	To    string    `json:"to"`
	State linkState `json:"state"`
}

func (m *matrix) summary() *meshJSON {
	sum := &meshJSON{Typical: m.roundTrip, BadHosts: []string{}, BadLinks: []badLinkJSON{}}
	for _, i := range m.badHosts {
		sum.BadHosts = append(sum.BadHosts, m.names[i])
	}
	for _, l := range m.badLinks {
		sum.BadLinks = append(sum.BadLinks, badLinkJSON{m.names[l.from], l.To, l.State})
	}
	return sum
}
