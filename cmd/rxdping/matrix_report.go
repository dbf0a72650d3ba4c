package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

const (
	// Up to maxFigureHosts, a matrix has room for a figure in each cell.
	maxFigureHosts, figureWidth = 8, 6
	maxMatrixHostWidth          = 20
	// maxFindings is how many bad hosts, and how many bad links, the text lists.
	maxFindings = 20
)

var (
	stateMarks  = [...]string{linkToSelf: `\`, linkGood: ".", linkUntested: "?", linkSlow: "s", linkSmallMTU: "m", linkLossy: "L", linkDown: "X"}
	stateWords  = map[linkState]string{linkToSelf: "-", linkUntested: "?", linkDown: "down"} // in place of a figure
	stateStyles = map[linkState]style{linkSlow: cyan, linkSmallMTU: cyan, linkLossy: yellow, linkDown: red}
)

func (p *printer) paintState(s linkState, text string) string {
	if !s.bad() {
		return text
	}
	return p.paint(stateStyles[s], text)
}

// labels returns the start of each row: the host's number and name, all of one width.
func (m *matrix) labels() (labels []string) {
	digits, width := len(strconv.Itoa(len(m.rows))), hostWidth(m.names, maxMatrixHostWidth)
	for i, name := range m.names {
		labels = append(labels, fmt.Sprintf("%*d %-*s ", digits, i+1, width, shorten(diag.Printable(name), width)))
	}
	return labels
}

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
		p.printMap(m)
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
	labels := m.labels()
	line := strings.Repeat(" ", decode.VisibleWidth(labels[0]))
	for to := range m.rows {
		line += fmt.Sprintf("%*d ", figureWidth, to+1)
	}
	p.printf("\n%s, from row to column; * stands out\n%s\n", title, strings.TrimRight(line, " "))
	for from, line := range labels {
		for _, l := range m.rows[from].Links {
			text, state, standsOut := stateWords[l.State], l.State, l.State == linkDown
			if text == "" {
				text, standsOut = figureOf(l)
				state = fault
			}
			if standsOut {
				line += p.paintState(state, fmt.Sprintf("%*s*", figureWidth, text))
			} else {
				line += fmt.Sprintf("%*s ", figureWidth, text)
			}
		}
		p.printf("%s\n", strings.TrimRight(line, " "))
	}
}

// printMap prints a mark for each link. If the line is too short for that, a
// mark stands for the worst link to several neighbouring hosts.
func (p *printer) printMap(m *matrix) {
	const numberEvery = 10 // columns
	labels, columns := m.labels(), max(p.columns, decode.Columns)
	indent := decode.VisibleWidth(labels[0])
	perMark := divideUp(len(m.rows), columns-indent)
	p.printf("\nFrom row to column:  . good  s slow  m small MTU  L lossy  X down  ? untested\n")
	if perMark > 1 {
		p.printf("Each column shows the worst of %d hosts.\n", perMark)
	}
	line := strings.Repeat(" ", indent)
	for to := 0; to < len(m.rows); to += numberEvery * perMark {
		if number := strconv.Itoa(to + 1); len(line+number) <= columns {
			line += fmt.Sprintf("%-*s", numberEvery, number)
		}
	}
	p.printf("%s\n", strings.TrimRight(line, " "))
	for from, line := range labels {
		for neighbours := range slices.Chunk(m.rows[from].Links, perMark) {
			worst := slices.MaxFunc(neighbours, byState).State
			line += p.paintState(worst, stateMarks[worst])
		}
		p.printf("%s\n", line)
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
	case l.State == linkSlow && l.unfinished:
		return text + fmt.Sprint("slow: 1 MiB had not arrived after ", l.Write)
	}
	return text + fmt.Sprintf("%v: round trip %v, 1 MiB in %v, loss %s%%", l.State, l.Median, l.Write, figure(100*l.Loss))
}

func (m *matrix) describeHost(host int) string {
	var badOut, badIn []meshCell
	testedIn := 0
	for other, row := range m.rows {
		out, in := m.rows[host].Links[other], row.Links[host]
		if row.Error != "" { // that host's failure explains its links
			continue
		}
		if out.State.bad() {
			badOut = append(badOut, out)
		}
		if in.State.bad() {
			badIn = append(badIn, in)
		}
		if in.LinkFigures != nil {
			testedIn++
		}
	}
	text := m.describeName(host) + ": "
	switch failure := m.rows[host].Error; {
	case failure != "" && testedIn > 0:
		return text + fmt.Sprintf("%s; %d of %d links to it are bad", failure, len(badIn), testedIn)
	case failure != "":
		return text + failure
	}
	worst := slices.MaxFunc(slices.Concat(badOut, badIn), byState)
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
