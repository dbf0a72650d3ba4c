package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/rxd"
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

// hostsFlags is --hosts.
type hostsFlags struct{ file string }

func (f *hostsFlags) register(flags *pflag.FlagSet) {
	flags.Var(textValue(&f.file, "FILE", "a file name, such as hosts.txt"), "hosts", "read hosts from FILE, one on each line; - is standard input")
}

// list returns the hosts in the arguments and in the file, each once.
func (f *hostsFlags) list(cmd *cobra.Command, args []string) (hosts []string, err error) {
	for _, arg := range args {
		if err := checkHost(arg); err != nil {
			return nil, fmt.Errorf("host %q: %w", arg, err)
		}
	}
	inFile, err := f.read(cmd)
	if err != nil {
		return nil, fmt.Errorf("--hosts: %w", err)
	}
	seen := make(map[string]bool)
	for _, host := range slices.Concat(args, inFile) {
		key := canonicalHost(host)
		if !seen[key] {
			seen[key] = true
			hosts = append(hosts, host)
		}
	}
	if len(hosts) > maxHosts {
		return nil, fmt.Errorf("%d hosts are over the limit of %d", len(hosts), maxHosts)
	}
	return hosts, nil
}

func (f *hostsFlags) read(cmd *cobra.Command) ([]string, error) {
	switch f.file {
	case "":
		return nil, nil
	case "-":
		lines, err := readLines(cmd.InOrStdin())
		if err != nil {
			return nil, err
		}
		return parseHosts(lines)
	}
	return parseFile(f.file, parseHosts)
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

func hostWidth(hosts []string, most int) int {
	width := len("host")
	for _, host := range hosts {
		width = max(width, decode.VisibleWidth(diag.Printable(host)))
	}
	return min(width, most)
}

// shorten cuts the middle out of a name that is longer than width, since hosts
// tend to differ at either end.
func shorten(name string, width int) string {
	runes := []rune(name)
	if len(runes) <= width {
		return name
	}
	head := width / 2
	return string(runes[:head]) + "~" + string(runes[len(runes)-(width-head-1):])
}

// A hostResult is what pinging one of several hosts gave.
type hostResult struct {
	server netip.AddrPort // not valid if the name did not resolve
	pings  diag.Pings
	report diag.Report
	err    error
}

type hostJSON struct {
	Host    string `json:"host"`
	Peer    string `json:"peer,omitempty"`
	Version string `json:"server_version,omitempty"`
	countsJSON
	*rttJSON
	diag.Trouble
	Error string `json:"error,omitempty"`
}

type hostsJSON struct {
	Hosts  int `json:"hosts"`
	Failed int `json:"failed_hosts"`
}

const hostColumnsFormat = "%-*s %6s %8s %9s %9s %8s"

// pingHosts pings all the hosts at once, and prints their rows in the order given.
func (f *clientFlags) pingHosts(ctx context.Context, out *printer, hosts []string, o diag.PingOptions) error {
	cfg, err := f.open(out)
	if err != nil {
		return err
	}
	// Many spinning endpoints would delay each other, and that would show as round trip.
	cfg.Spin = -1
	results := make([]chan hostResult, len(hosts))
	for i := range results {
		results[i] = make(chan hostResult, 1)
	}
	go forEachHost(len(hosts), func(i int) { results[i] <- f.pingHost(ctx, cfg, hosts[i], o) })

	width := hostWidth(hosts, maxHostWidth)
	out.printf(hostColumnsFormat+"\n", width, "host", "sent", "received", "p50", "max", "resends")
	sum := &out.sum
	sum.countsJSON, sum.hostsJSON = new(countsJSON), &hostsJSON{Hosts: len(hosts)}
	var advice string
	for i, host := range hosts {
		r := <-results[i]
		sum.add(out.printHost(host, width, r))
		if r.err != nil {
			sum.hostsJSON.Failed++
		}
		if advice == "" && unanswered(r.err, r.report) {
			advice = "\n" + f.serveAdvice(r.server)
		}
	}
	if failed := sum.hostsJSON.Failed; failed > 0 {
		return diag.PeerError{Err: fmt.Errorf("%d of %s failed%s", failed, decode.Count(uint64(len(hosts)), "host"), advice)}
	}
	return nil
}

var errInterrupted = errors.New("interrupted before it was tested")

func (f *clientFlags) pingHost(ctx context.Context, cfg rxd.Config, host string, o diag.PingOptions) (r hostResult) {
	if ctx.Err() != nil {
		return hostResult{err: errInterrupted}
	}
	r.server, r.err = f.lookUp(ctx, host, f.iface, f.timeout)
	if r.err != nil {
		return r
	}
	client, err := diag.Dial(f.clientConfig(cfg, r.server, hostName(host)))
	if err != nil {
		r.err = err
		return r
	}
	r.pings, r.err = client.Ping(ctx, o)
	client.Close()
	r.report = client.Report()
	return r
}

// printHost prints a host's row, with the reason for a failure below it.
func (p *printer) printHost(host string, width int, r hostResult) countsJSON {
	total := r.report.Total()
	row := hostJSON{
		Host: host, Version: r.report.ServerVersion, countsJSON: countsJSON{r.pings.Sent, r.pings.Received, r.pings.Corrupt},
		rttJSON: newRTTJSON(r.pings), Trouble: total.Trouble, Error: errorText(r.err),
	}
	if r.server.IsValid() {
		row.Peer = r.server.String()
	}
	p.event("host", row)

	median, longest := "-", "-"
	if r.pings.Received > 0 {
		median, longest = decode.Duration(r.pings.RTT.Percentile(50)), decode.Duration(r.pings.RTT.Max)
	}
	line := fmt.Sprintf(hostColumnsFormat, width, shorten(diag.Printable(host), width),
		fmt.Sprint(row.Sent), fmt.Sprint(row.Received), median, longest, fmt.Sprint(total.Retransmits))
	switch {
	case r.err != nil:
		line = p.paint(red, line)
	case row.Received < row.Sent || total.Lost() > 0:
		line = p.paint(yellow, line)
	}
	p.printf("%s\n", line)
	if r.err != nil {
		p.printf("%s", decode.WrapText("  failed: ", 4, row.Error))
	}
	return row.countsJSON
}
