package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

const (
	// Up to maxFigureHosts, a matrix has room for a figure in each cell.
	maxFigureHosts, figureWidth = 8, 7
	maxMatrixHostWidth          = 20
	// maxFindings is how many bad hosts, and how many bad links, the text lists.
	maxFindings = 20
)

var (
	stateMarks  = [...]string{linkToSelf: `\`, linkGood: ".", linkUntested: "?", linkSlow: "s", linkSmallMTU: "m", linkLossy: "L", linkDown: "X"}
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
	digits, width := len(strconv.Itoa(len(m.names))), hostWidth(m.names, maxMatrixHostWidth)
	for i, name := range m.names {
		labels = append(labels, fmt.Sprintf("%*d %-*s ", digits, i+1, width, shorten(diag.Printable(name), width)))
	}
	return labels
}

func (p *printer) printMatrix(m *matrix, found findings) {
	if len(m.hosts) <= maxFigureHosts {
		p.printFigures(m, "Median round trip in ms", func(l *diag.MeshLink) (string, linkState) {
			text := fmt.Sprintf("%.5s", strconv.FormatFloat(l.Median.Seconds()*1e3, 'f', 3, 64))
			return strings.TrimSuffix(text, "."), stateIf(m.slowPings(l), linkSlow)
		})
		p.printFigures(m, "Loss in %", func(l *diag.MeshLink) (string, linkState) {
			return strings.TrimSuffix(fmt.Sprintf("%.1f", 100*l.Loss()), ".0"), stateIf(l.Loss() >= lossyShare, linkLossy)
		})
	} else {
		p.printMap(m)
	}
	p.printf("\n")
	p.field("links", "%d tested: %d good, %d slow, %d of small MTU, %d lossy, %d down",
		m.tested(), m.count(linkGood), m.count(linkSlow), m.count(linkSmallMTU), m.count(linkLossy), m.count(linkDown))
	if m.roundTrip > 0 {
		p.field("typically", "round trip %s, 1 MiB in %s, packets of %d bytes", decode.Duration(m.roundTrip), decode.Duration(m.write), m.payload)
	}
	p.printFindings("bad host", len(found.hosts), func(i int) string { return m.describeHost(found.hosts[i]) })
	p.printFindings("bad link", len(found.links), func(i int) string { return m.describeLink(found.links[i]) })
}

func stateIf(bad bool, state linkState) linkState {
	if bad {
		return state
	}
	return linkGood
}

// printFigures prints one figure for each link, with a star if it stands out.
func (p *printer) printFigures(m *matrix, title string, figureOf func(*diag.MeshLink) (string, linkState)) {
	labels := m.labels()
	line := strings.Repeat(" ", decode.VisibleWidth(labels[0]))
	for to := range m.hosts {
		line += fmt.Sprintf("%*d ", figureWidth-1, to+1)
	}
	p.printf("\n%s, from row to column; * stands out\n%s\n", title, strings.TrimRight(line, " "))
	for from, line := range labels {
		for to := range m.hosts {
			state := m.state(from, to)
			text, special := map[linkState]string{linkToSelf: "-", linkUntested: "?", linkDown: "down"}[state]
			if !special {
				text, state = figureOf(m.hosts[from].Links[to])
			}
			star := " "
			if state.bad() {
				star = "*"
			}
			line += p.paintState(state, fmt.Sprintf("%*s%s", figureWidth-1, text, star))
		}
		p.printf("%s\n", strings.TrimRight(line, " "))
	}
}

// printMap prints a mark for each link. If the line is too short for that, a
// mark stands for the worst link to several neighbouring hosts.
func (p *printer) printMap(m *matrix) {
	const numberEvery = 10 // columns
	labels := m.labels()
	indent := decode.VisibleWidth(labels[0])
	perMark := int(divideUp(int64(len(m.hosts)), int64(max(p.columns, decode.Columns)-indent)))
	marks := int(divideUp(int64(len(m.hosts)), int64(perMark)))
	p.printf("\nFrom row to column:  . good  s slow  m small MTU  L lossy  X down  ? untested\n")
	if perMark > 1 {
		p.printf("Each column shows the worst of %d hosts.\n", perMark)
	}
	line := strings.Repeat(" ", indent)
	for mark := 0; mark < marks; mark += numberEvery {
		if number := strconv.Itoa(mark*perMark + 1); indent+mark+len(number) <= max(p.columns, decode.Columns) {
			line += fmt.Sprintf("%-*s", numberEvery, number)
		}
	}
	p.printf("%s\n", strings.TrimRight(line, " "))
	for from, line := range labels {
		for mark := range marks {
			worst := linkToSelf
			for to := mark * perMark; to < min((mark+1)*perMark, len(m.hosts)); to++ {
				worst = max(worst, m.state(from, to))
			}
			line += p.paintState(worst, stateMarks[worst])
		}
		p.printf("%s\n", line)
	}
}

func (p *printer) printFindings(name string, n int, describe func(i int) string) {
	for i := range min(n, maxFindings) {
		p.field(name, "%s", describe(i))
	}
	if n > maxFindings {
		p.field("", "and %d more, which --json lists", n-maxFindings)
	}
}

func (m *matrix) describeName(host int) string {
	return fmt.Sprintf("%s (%d)", diag.Printable(m.names[host]), host+1)
}

func (m *matrix) describeLink(pair hostPair) string {
	from, to := m.describeName(pair.from), m.describeName(pair.to)
	l, state := m.hosts[pair.from].Links[pair.to], m.state(pair.from, pair.to)
	text := fmt.Sprintf("%s to %s: ", from, to)
	switch {
	case state == linkDown && l.Arrived:
		return text + fmt.Sprintf("down: its packets arrive and no answer does, so the block is from %s to %s", to, from)
	case state == linkDown:
		return text + "down: " + l.Error
	case state == linkSmallMTU:
		return text + fmt.Sprintf("small MTU: its packets came to only %d bytes", l.MaxPayload)
	case state == linkSlow && l.Unfinished:
		return text + "slow: 1 MiB had not arrived after " + decode.Duration(l.Write)
	}
	return text + fmt.Sprintf("%v: round trip %s, 1 MiB in %s, loss %s%%", state, decode.Duration(l.Median), decode.Duration(l.Write), figure(100*l.Loss()))
}

func (m *matrix) describeHost(host int) string {
	var badOut, badIn, testedIn int
	var worst hostPair
	for other, h := range m.hosts {
		if h.Err != nil { // that host's failure explains its links
			continue
		}
		out, in := hostPair{host, other}, hostPair{other, host}
		if m.state(host, other).bad() {
			badOut++
		}
		if m.state(other, host).bad() {
			badIn++
		}
		if h.Links[host] != nil {
			testedIn++
		}
		for _, l := range []hostPair{out, in} {
			if m.state(l.from, l.to) > m.state(worst.from, worst.to) {
				worst = l
			}
		}
	}
	text := m.describeName(host) + ": "
	switch err := m.hosts[host].Err; {
	case err != nil && testedIn > 0:
		return text + fmt.Sprintf("%s; %d of %d links to it are bad", errorText(err), badIn, testedIn)
	case err != nil:
		return text + errorText(err)
	}
	return text + fmt.Sprintf("bad links: %d from it and %d to it, such as %s", badOut, badIn, m.describeLink(worst))
}

// A meshRowJSON has the links from one host.
type meshRowJSON struct {
	Host    string         `json:"host"`
	Peer    string         `json:"peer,omitempty"`
	Version string         `json:"server_version,omitempty"`
	Links   []meshLinkJSON `json:"links"`
	Error   string         `json:"error,omitempty"`
}

type meshLinkJSON struct {
	To    string `json:"to"`
	State string `json:"state"`
	*meshPingsJSON
}

type meshPingsJSON struct {
	Sent        uint64  `json:"sent"`
	Received    uint64  `json:"received"`
	Loss        float64 `json:"loss"`
	P50         float64 `json:"rtt_p50_us,omitempty"`
	Max         float64 `json:"rtt_max_us,omitempty"`
	Write       float64 `json:"write_us,omitempty"`
	MaxPayload  int     `json:"max_payload,omitempty"`
	BlockedBack bool    `json:"blocked_back,omitempty"`
	Error       string  `json:"error,omitempty"`
}

type meshJSON struct {
	Typical  float64       `json:"typical_rtt_us,omitempty"`
	BadHosts []string      `json:"bad_hosts"`
	BadLinks []badLinkJSON `json:"bad_links"`
}

type badLinkJSON struct {
	From  string `json:"from"`
	To    string `json:"to"`
	State string `json:"state"`
}

// printMeshJSON prints an object for each row, and fills in the summary.
func (p *printer) printMeshJSON(m *matrix, found findings) {
	for from, h := range m.hosts {
		row := meshRowJSON{Host: m.names[from], Version: h.Version, Error: errorText(h.Err)}
		if h.Server.IsValid() {
			row.Peer = h.Server.String()
		}
		for to, l := range h.Links {
			link := meshLinkJSON{To: m.names[to], State: m.state(from, to).String()}
			if l != nil {
				link.meshPingsJSON = &meshPingsJSON{
					l.Sent, l.Received, l.Loss(), micros(l.Median), micros(l.Max), micros(l.Write), l.MaxPayload, l.Arrived, l.Error,
				}
			}
			row.Links = append(row.Links, link)
		}
		p.event("mesh", row)
	}
	sum := &meshJSON{Typical: micros(m.roundTrip), BadHosts: []string{}, BadLinks: []badLinkJSON{}}
	for _, i := range found.hosts {
		sum.BadHosts = append(sum.BadHosts, m.names[i])
	}
	for _, l := range found.links {
		sum.BadLinks = append(sum.BadLinks, badLinkJSON{m.names[l.from], m.names[l.to], m.state(l.from, l.to).String()})
	}
	p.sum.hostsJSON, p.sum.meshJSON = &hostsJSON{len(m.hosts), m.failedHosts()}, sum
}
