package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

const (
	maxHosts = 1024
	// hostsAtOnce bounds the sockets in use. A dead host holds one for the timeout.
	hostsAtOnce = 128
	// These replace ping's defaults when there are several hosts.
	hostsCount, hostsInterval = 5, 100 * time.Millisecond
	// maxHostWidth is what a row's other columns leave for the host.
	maxHostWidth = 33
)

func registerHosts(flags *pflag.FlagSet, file *string) {
	flags.Var(textValue(file, "FILE", "a file name, such as hosts.txt"), "hosts", "read hosts from FILE, one on each line; - is standard input")
}

// listHosts returns the hosts in the arguments and in the file, each once.
func listHosts(args []string, file string) (hosts []string, err error) {
	var inFile []string
	switch file {
	case "":
	case "-":
		inFile, err = parseText(os.Stdin, parseHosts)
	default:
		inFile, err = parseFile(file, parseHosts)
	}
	if err != nil {
		return nil, fmt.Errorf("--hosts: %w", err)
	}
	seen := make(map[address]bool)
	for _, host := range slices.Concat(args, inFile) {
		a, err := parseHost(host)
		if err != nil {
			return nil, fmt.Errorf("host %q: %w", host, err)
		}
		if key := (address{strings.ToLower(a.name), a.ip.Unmap(), a.port}); !seen[key] {
			seen[key] = true
			hosts = append(hosts, host)
		}
	}
	if len(hosts) > maxHosts {
		return nil, fmt.Errorf("%d hosts are over the limit of %d", len(hosts), maxHosts)
	}
	return hosts, nil
}

// forEachHost calls do with each number below n, hostsAtOnce at a time.
func forEachHost(n int, do func(i int)) {
	slots := make(chan struct{}, hostsAtOnce)
	var running sync.WaitGroup
	for i := range n {
		slots <- struct{}{}
		running.Go(func() {
			do(i)
			<-slots
		})
	}
	running.Wait()
}

// hostLabels returns the names at one width. It cuts the middle out of one that is
// longer than most, since hosts tend to differ at either end.
func hostLabels(names []string, most int) (labels []string) {
	longest := slices.MaxFunc(names, func(a, b string) int { return len(a) - len(b) })
	width := min(len(longest), most)
	for _, name := range names {
		if head := width / 2; len(name) > width {
			name = name[:head] + "~" + name[len(name)-(width-head-1):]
		}
		labels = append(labels, fmt.Sprintf("%-*s", width, diag.Printable(name)))
	}
	return labels
}

// A hostRow starts the object of one of several hosts.
type hostRow struct {
	Host    string         `json:"host"`
	Peer    netip.AddrPort `json:"peer,omitzero"` // not valid if the name did not resolve
	Version string         `json:"server_version,omitempty"`
	Error   string         `json:"error,omitempty"`
	silent  bool           // it failed without one packet coming back
}

type hostJSON struct {
	hostRow
	diag.Pings
}

type hostsJSON struct {
	Hosts  int    `json:"hosts"`
	Failed int    `json:"failed_hosts"`
	advice string // for the first that was silent
}

func (h *hostsJSON) add(row hostRow, f *endpointFlags) {
	h.Hosts++
	if row.Error != "" {
		h.Failed++
	}
	if row.silent && h.advice == "" {
		h.advice = "\n" + f.serveAdvice(row.Peer)
	}
}

const hostColumns = "%s %6v %8v %9v %9v %8v"

// pingHosts pings all the hosts at once, and prints their rows in the order given.
func (c *client) pingHosts(ctx context.Context, hosts []string, o diag.PingOptions) (err error) {
	c.cfg.Endpoint, err = c.open()
	if err != nil {
		return err
	}
	// Many spinning endpoints would delay each other, and that would show as round trip.
	c.cfg.Endpoint.Spin = -1
	if o.Count == 0 && o.Deadline == 0 {
		o.Count = hostsCount
	}
	labels, sum := hostLabels(append([]string{"host"}, hosts...), maxHostWidth), &c.out.sum
	c.out.printf(hostColumns+"\n", labels[0], "sent", "received", "p50", "max", "resends")
	sum.Counts, sum.hostsJSON = new(diag.Counts), new(hostsJSON)
	rows := make([]chan hostJSON, len(hosts))
	for i := range rows {
		rows[i] = make(chan hostJSON, 1)
	}
	go forEachHost(len(hosts), func(i int) {
		var row hostJSON
		row.Host, row.Drops = hosts[i], map[string]uint64{}
		err := c.pingHost(ctx, &row, o)
		row.Error = diag.ErrorText(err)
		rows[i] <- row
	})
	for i, result := range rows {
		row := <-result
		c.out.printHost(row, labels[1+i])
		sum.Add(row.Counts)
		sum.add(row.hostRow, &c.endpointFlags)
	}
	if failed := sum.hostsJSON.Failed; failed > 0 {
		return diag.PeerErrorf("%d of %s failed%s", failed, decode.Count(uint64(len(hosts)), "host"), sum.advice)
	}
	return nil
}

func (c *client) pingHost(ctx context.Context, row *hostJSON, o diag.PingOptions) error {
	if ctx.Err() != nil {
		return errors.New("interrupted before it was tested")
	}
	server, err := c.lookUp(ctx, row.Host, c.iface, c.cfg.Timeout)
	if err != nil {
		return err
	}
	row.Peer = server.Addr
	pinger, err := c.dial(server)
	if err != nil {
		return err
	}
	defer pinger.Close()
	row.Pings, err = pinger.Ping(ctx, c.pingTest(), o)
	row.Version, row.silent = pinger.Report().ServerVersion, pinger.Silent(err)
	return err
}

// printHost prints a host's row, with the reason for a failure below it.
func (p *printer) printHost(row hostJSON, label string) {
	p.event("host", row)
	times := cmp.Or(row.Times, new(diag.Times))
	line := fmt.Sprintf(hostColumns, label, row.Sent, row.Received, times.P50, times.Max, row.Retransmits)
	switch {
	case row.Error != "":
		p.printf("%s\n%s", p.paint(red, line), decode.WrapText("  failed: ", 4, row.Error))
	case row.Received < row.Sent || row.Lost() > 0:
		p.printf("%s\n", p.paint(yellow, line))
	default:
		p.printf("%s\n", line)
	}
}
