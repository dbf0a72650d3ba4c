package main

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"unicode"
)

const (
	maxHostsFile = 1 << 20
	// hostSeparators divide the columns of a spreadsheet's export, or a list.
	hostSeparators = ",;\t|"
)

// hostColumns are the headings of a column of hosts, the most exact first.
var hostColumns = []string{"address", "ip address", "ip", "host", "hostname", "host name", "hosts"}

// readHostsFile reads the file, or standard input if the path is "-".
func readHostsFile(path string, stdin io.Reader) ([]string, error) {
	r := stdin
	if path != "-" {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		r = f
	}
	b, err := io.ReadAll(io.LimitReader(r, maxHostsFile+1))
	if err != nil {
		return nil, err
	}
	hosts, err := parseHosts(b)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return hosts, nil
}

// A hostsLine is a line that is neither blank nor a comment.
type hostsLine struct {
	number int
	text   string
}

// parseHosts reads a list of hosts, or a table that has a column of them.
// docs/rxdping.md lists the forms.
func parseHosts(file []byte) (hosts []string, err error) {
	if len(file) > maxHostsFile {
		return nil, fmt.Errorf("it is over the limit of %s", sizeText(maxHostsFile))
	}
	lines := withoutAnsibleSettings(hostsLines(file))
	read := func(text string) ([]string, error) { return hostsInList(text, len(lines) == 1) }
	if len(lines) > 0 {
		if table, ok := parseHeading(lines[0].text); ok {
			read, lines = table.hostInRow, lines[1:]
		}
	}
	for _, line := range lines {
		found, err := read(line.text)
		for _, host := range found {
			err = errors.Join(err, checkHost(host))
		}
		if err != nil {
			return nil, fmt.Errorf("line %d, %.60q: %w", line.number, line.text, err)
		}
		hosts = append(hosts, found...)
	}
	if len(hosts) == 0 {
		return nil, errors.New("it lists no host")
	}
	return hosts, nil
}

func hostsLines(file []byte) (lines []hostsLine) {
	for i, text := range textLines(file) {
		comment := strings.HasPrefix(strings.TrimSpace(text), "#")
		excelHint := strings.HasPrefix(text, "sep=")
		if !comment && !excelHint && strings.TrimFunc(text, isHostSeparator) != "" {
			lines = append(lines, hostsLine{i + 1, text})
		}
	}
	return lines
}

// withoutAnsibleSettings drops an inventory's [group:vars] and [group:children]
// sections, because their lines name variables and groups, and not hosts.
func withoutAnsibleSettings(lines []hostsLine) (kept []hostsLine) {
	inSettings := false
	for _, line := range lines {
		text, _, _ := strings.Cut(line.text, "#")
		text = strings.TrimSpace(text)
		if isAnsibleSection(text) {
			inSettings = strings.HasSuffix(text, ":vars]") || strings.HasSuffix(text, ":children]")
		}
		if !inSettings {
			kept = append(kept, line)
		}
	}
	return kept
}

func isAnsibleSection(word string) bool {
	return strings.HasPrefix(word, "[") && strings.HasSuffix(word, "]") && !isAddress(word)
}

func isHostSeparator(r rune) bool {
	return unicode.IsSpace(r) || r == '"' || r == '\'' || strings.ContainsRune(hostSeparators, r)
}

// hostsInList reads a line of a file that has no heading.
func hostsInList(text string, onlyLine bool) ([]string, error) {
	text, _, _ = strings.Cut(text, "#")
	words := strings.FieldsFunc(text, isHostSeparator)
	// MPI and Ansible put settings after a host, as in "node1 slots=4".
	if i := slices.IndexFunc(words, func(w string) bool { return strings.Contains(w, "=") }); i > 0 {
		words = words[:i]
	}
	for i, word := range words {
		words[i] = word[strings.LastIndex(word, "@")+1:] // ssh's lists have user@host
	}
	words, err := attachPorts(words)
	if err != nil {
		return nil, err
	}
	addresses := 0
	for _, word := range words {
		if isAddress(word) {
			addresses++
		}
	}
	switch {
	case len(words) == 1 && isAnsibleSection(words[0]):
		return nil, nil // it is the name of one of Ansible's groups
	case addresses == 1 && isAddress(words[0]):
		return words[:1], nil // the rest are its names, as in /etc/hosts
	case len(words) <= 1 || addresses == len(words) || onlyLine:
		return words, nil
	}
	return nil, errors.New(`it is not clear which word is the host: put one host on each line, or head its column "host"`)
}

// attachPorts makes each number the port of the host before it. A number that
// cannot be one is an error, since ignoring it would test the wrong port.
func attachPorts(words []string) (hosts []string, err error) {
	for i, word := range words {
		if i == 0 || strings.Trim(word, "0123456789") != "" {
			hosts = append(hosts, word)
			continue
		}
		last := len(hosts) - 1
		if isAddress(hosts[0]) && !isAddress(hosts[last]) {
			return nil, fmt.Errorf("it is not clear whose port %s is: put it right after the address", word)
		}
		hosts[last] = withPort(hosts[last], word)
		err = checkHost(hosts[last])
		if err != nil {
			return nil, err
		}
	}
	return hosts, nil
}

func withPort(host, port string) string { return net.JoinHostPort(strings.Trim(host, "[]"), port) }

// isAddress reports whether a word is an IP address, with or without a port.
func isAddress(word string) bool {
	host, _, _ := splitAddress(word)
	_, err := netip.ParseAddr(host)
	return err == nil
}

// A hostsTable says where the rows under a heading have their hosts.
type hostsTable struct {
	separator  rune // zero for spaces
	host, port int  // the columns; port is -1 if there is none
}

func parseHeading(text string) (t hostsTable, ok bool) {
	if i := strings.IndexAny(text, hostSeparators); i >= 0 {
		t.separator = rune(text[i])
	}
	headings, _ := t.cells(strings.ToLower(text)) // a line that cannot be split is no heading
	t.port = slices.Index(headings, "port")
	for _, name := range hostColumns {
		t.host = slices.Index(headings, name)
		if t.host >= 0 {
			return t, true
		}
	}
	return t, false
}

func (t hostsTable) cells(text string) ([]string, error) {
	if t.separator == 0 {
		return strings.FieldsFunc(text, isHostSeparator), nil
	}
	r := csv.NewReader(strings.NewReader(text))
	r.Comma, r.LazyQuotes = t.separator, true
	cells, err := r.Read()
	for i := range cells {
		cells[i] = strings.TrimFunc(cells[i], isHostSeparator)
	}
	return cells, err
}

func (t hostsTable) hostInRow(text string) ([]string, error) {
	cells, err := t.cells(text)
	switch {
	case err != nil:
		return nil, err
	case t.host >= len(cells) || cells[t.host] == "":
		return nil, fmt.Errorf("column %d has no host", t.host+1)
	case t.port < 0 || t.port >= len(cells) || cells[t.port] == "":
		return []string{cells[t.host]}, nil
	}
	return []string{withPort(cells[t.host], cells[t.port])}, nil
}
