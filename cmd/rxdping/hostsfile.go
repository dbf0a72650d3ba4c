package main

// A hosts file follows this grammar, which docs/rxdping.md explains. A line that
// does not fit is an error, so that no host is dropped in silence.
//
//	file    = [heading] line... | headings row...
//	line    = entry... setting... | address name... | "[" group "]"
//	entry   = [user "@"] host [port]
//	setting = name "=" value
//
// A host may have ranges in it, and stands for all that they spell.

import (
	"encoding/csv"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	// maxListed bounds the hosts of a file, repeats included. Batch systems list a host once for each core.
	maxListed = 1 << 18
	// leastBarePort is the least number after a host that cannot be a count of slots.
	leastBarePort = 1024
	// delimiters divide the columns of a spreadsheet's export.
	delimiters = ",;\t|"
)

// hostHeadings head a column of hosts, the most exact first.
var hostHeadings = []string{"address", "ipaddress", "ip", "internalip", "host", "hostname", "hosts", "node", "nodes", "nodename", "name"}

var (
	// A blank line has at most the separators of empty cells, a rule, a comment or Excel's hint.
	blankLine = regexp.MustCompile(`^([\pZ\s,;|"'=+-]*|[\pZ\s"]*#.*|"?sep=.*)$`)
	groupLine = regexp.MustCompile(`^\s*\[[A-Za-z_][\w.-]*(:vars|:children)?\]\s*([#;].*)?$`)
	setting   = regexp.MustCompile(`[\s,;]([\w.-]+)\s*=\s*("[^"]*"|'[^']*'|[^\s,;]*)`)
	word      = regexp.MustCompile(`(\[[^\]\s]*\]|[^\pZ\s,;|"'])+`)
	wideGap   = regexp.MustCompile(`\s{2,}`)
	number    = regexp.MustCompile(`^\d+$`)
	numbers   = regexp.MustCompile(`\[(\d+([-:]\d+)?(,\d+(-\d+)?)*)\]`)
	// ownNames matches the lines that a system puts in /etc/hosts, which name no other host.
	ownNames = regexp.MustCompile(`^\s*(127\.0\.1\.1\s|\S+\s(.*\s)?(localhost|ip6-|broadcasthost))`)
)

func parseHosts(file []string) (hosts []string, err error) {
	lines := hostsLines(file)
	named := 0 // lines as in /etc/hosts
	for _, line := range lines {
		if namedAddress(wordsOf(file[line])) {
			named++
		}
	}
	read := func(text string) ([]string, error) { return hostsInLine(text, len(lines) == 1, named > 1) }
	if len(lines) > 0 {
		if table, ok := parseHeadings(file[lines[0]]); ok {
			lines = lines[1:]
			if table.columns > 1 {
				read = table.hostsInRow
			}
		}
	}
	for _, line := range lines {
		found, err := read(file[line])
		for i := 0; err == nil && i < len(found); i++ {
			hosts, err = appendRange(hosts, found[i])
		}
		if err != nil {
			return nil, fmt.Errorf("line %d, %.60q: %w", line+1, file[line], err)
		}
	}
	if len(hosts) == 0 {
		return nil, errors.New("it lists no host")
	}
	return hosts, nil
}

// hostsLines returns the indices of the lines that are not blank. Of an Ansible inventory it
// leaves out the groups' names, its ";" comments, and the sections that list variables or groups.
func hostsLines(file []string) (lines []int) {
	inventory, listsHosts := slices.ContainsFunc(file, groupLine.MatchString), true
	for i, text := range file {
		switch group := groupLine.FindStringSubmatch(text); {
		case group != nil:
			listsHosts = group[1] == ""
		case inventory && strings.HasPrefix(strings.TrimSpace(text), ";"):
		case listsHosts && !blankLine.MatchString(text):
			lines = append(lines, i)
		}
	}
	return lines
}

// wordsOf returns the words that come before any comment.
func wordsOf(text string) []string {
	text, _, _ = strings.Cut(text, "#")
	return word.FindAllString(text, -1)
}

// namedAddress reports whether the words are an address and then names, which have no port.
func namedAddress(words []string) bool {
	return len(words) > 1 && isAddress(words[0]) && !slices.ContainsFunc(words[1:], func(name string) bool { return !isHostName(name) })
}

// hostsInLine reads a line that is no row of a table. Several names after an
// address could be further hosts, unless other lines show that the file is an /etc/hosts.
func hostsInLine(text string, onlyLine, etcHosts bool) (hosts []string, err error) {
	text, _, _ = strings.Cut(text, "#")
	words := wordsOf(setting.ReplaceAllString(text, " "))
	for _, s := range setting.FindAllStringSubmatch(text, -1) {
		switch name := withoutSpacing.Replace(strings.ToLower(s[1])); {
		case len(words) == 1 && (name == "ansiblehost" || name == "ansiblesshhost"):
			words = wordsOf(s[2])
		case strings.Contains(text, "ansible_"): // Its other variables say nothing of where the host is.
		case name == "port" || slices.Contains(hostHeadings, name):
			return nil, fmt.Errorf("%s= may say what to test, or be meant for another program: leave it out, and write HOST or HOST:PORT", s[1])
		}
	}
	for i, w := range words {
		if i > 0 && number.MatchString(w) && !number.MatchString(words[i-1]) {
			hosts[len(hosts)-1] = withPort(hosts[len(hosts)-1], w)
		} else {
			hosts = append(hosts, withoutUser(w))
		}
	}
	for _, host := range hosts {
		if _, port, err := net.SplitHostPort(numbers.ReplaceAllString(host, "")); err == nil && isSlots(port) {
			return nil, fmt.Errorf(`%s may count slots, or be a port: leave it out, write slots=%[1]s, or put it in a column headed "port"`, port)
		}
	}
	if len(hosts) < 2 || !slices.ContainsFunc(hosts, func(host string) bool { return !isAddress(host) }) {
		return hosts, nil
	}
	// As in /etc/hosts, blanks alone divide an address from its names.
	named := namedAddress(hosts) && !strings.ContainsAny(text, ",;|")
	switch {
	case named && ownNames.MatchString(text):
		return nil, nil
	case named && (etcHosts || len(hosts) == 2):
		return hosts[:1], nil
	case !named && onlyLine:
		return hosts, nil
	}
	return nil, errors.New(`it is not clear which word is the host: put one host on each line, or head its column "host"`)
}

func isSlots(port string) bool {
	n, err := strconv.Atoi(port)
	return err == nil && n < leastBarePort
}

func isAddress(word string) bool {
	a, _ := parseHost(word)
	return a.ip.IsValid()
}

func withoutUser(word string) string { return word[strings.LastIndex(word, "@")+1:] }

func withPort(host, port string) string {
	if isAddress(host) {
		return net.JoinHostPort(strings.Trim(host, "[]"), port)
	}
	return host + ":" + port
}

// appendRange checks and appends the hosts that a pattern spells, such as
// Slurm's node[01-03,07] or Ansible's node[01:03].
func appendRange(hosts []string, pattern string) (_ []string, err error) {
	const longest = 300 // a name has up to 253 bytes
	at := numbers.FindStringSubmatchIndex(pattern)
	switch {
	case len(hosts) == maxListed || len(pattern) > longest:
		return nil, fmt.Errorf("a file may list %d hosts, of up to %d bytes each", maxListed, longest)
	case at == nil && strings.Index(pattern, "[") > 0:
		return nil, errors.New("want a range of numbers, such as node[01-03,07] or node[01:03]")
	case at == nil:
		_, err := parseHost(pattern)
		return append(hosts, pattern), err
	}
	for span := range strings.SplitSeq(pattern[at[2]:at[3]], ",") {
		ends := strings.FieldsFunc(span, func(r rune) bool { return r == '-' || r == ':' })
		first, firstErr := strconv.ParseUint(ends[0], 10, 32)
		last, lastErr := strconv.ParseUint(ends[len(ends)-1], 10, 32)
		if firstErr != nil || lastErr != nil || last < first || last-first >= maxHosts {
			return nil, fmt.Errorf("the range %s must count up, through at most %d numbers", span, maxHosts)
		}
		for n := first; n <= last; n++ {
			hosts, err = appendRange(hosts, fmt.Sprintf("%s%0*d%s", pattern[:at[0]], len(ends[0]), n, pattern[at[1]:]))
			if err != nil {
				return nil, err
			}
		}
	}
	return hosts, nil
}

// A hostsTable says where the rows under a line of headings have their hosts.
type hostsTable struct {
	delimiter           rune // zero for blanks
	wide                bool // As kubectl prints it, a single blank is part of a cell.
	columns, host, port int  // port is -1 if there is none
}

var withoutSpacing = strings.NewReplacer(" ", "", "_", "", "-", "")

// parseHeadings takes a line for headings if it has a known one, and neither an address nor a setting.
func parseHeadings(text string) (t hostsTable, ok bool) {
	if strings.Trim(text, ` "`+delimiters) == "node" { // Machines are called that, and a spreadsheet would have "Node".
		return t, false
	}
	if strings.HasPrefix(text, "NAME  ") {
		t.wide = true
	} else if i := strings.IndexAny(text, delimiters); i >= 0 {
		t.delimiter = rune(text[i])
	} else if slices.Contains(hostHeadings, withoutSpacing.Replace(strings.ToLower(text))) {
		return hostsTable{columns: 1}, true // It is one heading, though it may be two words.
	}
	headings := t.cells(text)
	if slices.ContainsFunc(headings, isAddress) || setting.MatchString(text) {
		return t, false
	}
	for i, h := range headings {
		headings[i] = withoutSpacing.Replace(strings.ToLower(h))
	}
	t.columns, t.port = len(headings), slices.Index(headings, "port")
	for _, name := range hostHeadings {
		t.host = slices.Index(headings, name)
		if t.host >= 0 {
			return t, true
		}
	}
	return t, false
}

// cells splits a row. It leaves out comments, and the empty cells at the end.
func (t hostsTable) cells(text string) []string {
	if cells := wideGap.Split(strings.TrimSpace(text), -1); t.wide && (t.columns == 0 || len(cells) == t.columns) {
		return cells
	}
	if t.delimiter == 0 {
		return wordsOf(text)
	}
	r := csv.NewReader(strings.NewReader(text))
	r.Comma, r.LazyQuotes, r.TrimLeadingSpace = t.delimiter, true, t.delimiter != '\t'
	cells, _ := r.Read() // With lazy quotes, any one line can be read.
	for i, cell := range cells {
		cells[i] = strings.Join(wordsOf(cell), " ")
	}
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	return cells
}

func (t hostsTable) hostsInRow(text string) ([]string, error) {
	cells := t.cells(text)
	if t.host >= len(cells) || cells[t.host] == "" {
		return nil, fmt.Errorf("column %d has no host", t.host+1)
	}
	host := withoutUser(cells[t.host])
	// Between blanks, an empty cell or one of two words shifts the rest. An address shows that none came before it.
	aligned := len(cells) == t.columns || t.delimiter == 0 && t.port < 0 && isAddress(host) || t.delimiter != 0 && len(cells) < t.columns
	switch {
	case strings.EqualFold(host, "HostName"):
		return nil, errors.New("a configuration file of ssh is no list of hosts: put one host on each line")
	case !aligned:
		return nil, fmt.Errorf("it has %d cells, under %d headings", len(cells), t.columns)
	case t.port < 0 || t.port >= len(cells) || cells[t.port] == "":
		return []string{host}, nil
	}
	return []string{withPort(host, cells[t.port])}, nil
}
