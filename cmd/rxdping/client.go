package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/rxd"
)

// clientFlags are common to the commands that run a test.
type clientFlags struct {
	endpointFlags
	sizes         []int
	op            diag.Op
	verify, dgram bool
	timeout       time.Duration
	flows         int // -P
}

// register adds the flags that the demo has too.
func (f *clientFlags) register(flags *pflag.FlagSet, out *printer, sizeHelp string) {
	f.op = diag.Send
	flags.VarP(value[[]int]{&f.sizes, "SIZE", func(s string) ([]int, error) { return parseSizes(s, diag.MaxSize) }}, "size", "s", sizeHelp)
	flags.Var(choiceValue(&f.op, diag.Ops...), "op", "the operation: "+oneOf(diag.Ops))
	flags.BoolVar(&f.verify, "verify", false, "check every byte that arrives")
	flags.BoolVar(&f.dgram, "dgram", false, "send bare datagrams, with no reliability")
	f.endpointFlags.register(flags)
	out.register(flags)
}

// command returns a command that runs test against the host in its argument.
func (f *clientFlags) command(out *printer, sizeHelp string, test func(context.Context, *session) error) *cobra.Command {
	cmd := &cobra.Command{
		Args: takes(1, 1, "one host, such as 192.0.2.1 or [::1]:7471"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := f.check(); err != nil {
				return err
			}
			return f.run(cmd.Context(), out, args[0], test)
		},
	}
	f.registerAll(cmd.Flags(), out, sizeHelp)
	return cmd
}

func (f *clientFlags) registerAll(flags *pflag.FlagSet, out *printer, sizeHelp string) {
	flags.SortFlags = false
	f.timeout = 5 * time.Second
	f.register(flags, out, sizeHelp)
	f.registerInterfaces(flags)
	flags.VarP(durationValue(&f.timeout, time.Millisecond), "timeout", "W", "how long to wait for an answer")
}

// run runs test against one host.
func (f *clientFlags) run(ctx context.Context, out *printer, host string, test func(context.Context, *session) error) error {
	server, err := f.lookUp(ctx, host, f.iface, f.timeout)
	if err != nil {
		return fmt.Errorf("host %q: %w", host, err)
	}
	cfg, err := f.open(out)
	if err != nil {
		return err
	}
	s, err := f.dial(out, cfg, server, hostName(host))
	if err != nil {
		return err
	}
	err = test(ctx, s)
	if unanswered(err, s.Report()) {
		err = fmt.Errorf("%w\n%s", err, f.serveAdvice(server))
	}
	s.finish()
	return err
}

func (f *clientFlags) check() error {
	outside := func(least, most int) bool {
		return slices.ContainsFunc(f.sizes, func(n int) bool { return n < least || n > most })
	}
	switch {
	case f.op == diag.Atomic && outside(diag.AtomicSize, diag.AtomicSize):
		return fmt.Errorf("--op atomic is a fetch-add on %d bytes: leave out -s/--size", diag.AtomicSize)
	case !f.dgram:
	case f.op != diag.Send:
		return fmt.Errorf("--dgram can only send: --op %s needs the reliable layer", f.op)
	case f.encrypted():
		return errors.New("--dgram cannot carry --secret-file or --cert: bare datagrams are not encrypted")
	case f.wire != "native":
		return errors.New("--dgram has no wire format: leave out --wire")
	case f.rails != nil:
		return errors.New("--dgram cannot use --rails: the reliable layer does the striping")
	case f.paths > 1:
		return errors.New("--dgram cannot use --paths: the reliable layer does the striping")
	case outside(diag.MinDatagram, diag.MaxDatagram):
		return fmt.Errorf("-s/--size: with --dgram, want %d to %d bytes, such as 1400", diag.MinDatagram, diag.MaxDatagram)
	}
	return f.endpointFlags.check()
}

// wholeDatagram is the most that fits an Ethernet frame over both IPv4 and IPv6.
const wholeDatagram = 1452

// sizesOr returns --size if it was given. Otherwise it returns the defaults,
// adjusted to what the operation allows.
func (f *clientFlags) sizesOr(defaults ...int) (sizes []int) {
	switch {
	case f.sizes != nil:
		return f.sizes
	case f.op == diag.Atomic:
		return []int{diag.AtomicSize}
	case !f.dgram:
		return defaults
	}
	for _, n := range defaults {
		sizes = append(sizes, min(n, wholeDatagram))
	}
	return slices.Compact(sizes)
}

func (f *clientFlags) test(mode diag.Mode, size, window int) diag.Test {
	return diag.Test{Mode: mode, Op: f.op, Size: size, Window: window, Verify: f.verify}
}

// noun names what the test counts.
func (f *clientFlags) noun() string {
	switch {
	case f.dgram:
		return "datagram"
	case f.op == diag.Send:
		return "message"
	case f.op == diag.Tagged:
		return "tagged message"
	case f.op == diag.Atomic:
		return "fetch-add"
	}
	return string(f.op)
}

// A session is an open client, and the summary that its tests add to.
type session struct {
	*diag.Client
	flags  *clientFlags
	out    *printer
	server netip.AddrPort
	sum    *summaryJSON
}

func (f *clientFlags) clientConfig(cfg rxd.Config, server netip.AddrPort, name string) diag.ClientConfig {
	if f.rails == nil {
		cfg.Addr = diag.ClientAddress(server.Addr())
	}
	return diag.ClientConfig{Server: server, Name: name, Endpoint: cfg, Datagram: f.dgram, Timeout: f.timeout, Flows: f.flows}
}

func (f *clientFlags) dial(out *printer, cfg rxd.Config, server netip.AddrPort, name string) (*session, error) {
	client, err := diag.Dial(f.clientConfig(cfg, server, name))
	if err != nil {
		return nil, err
	}
	s := &session{Client: client, flags: f, out: out, server: server, sum: &out.sum}
	s.sum.countsJSON = new(countsJSON)
	s.sum.setupJSON = &setupJSON{Peer: server.String(), Op: f.op, Wire: f.wire, Encrypted: f.encrypted(), Verify: f.verify}
	if f.dgram {
		s.sum.Wire = "dgram"
	}
	s.sum.Link = client.Report().Link.Name
	out.event("start", startJSON{s.sum.setupJSON, s.sum.Link, diag.Version()})
	return s, nil
}

// heading says what is about to be measured.
func (s *session) heading(what string, args ...any) {
	how := "over " + s.sum.Link
	if s.sum.Wire == "libfabric" {
		how += ", libfabric wire"
	}
	if s.sum.Encrypted {
		how += ", encrypted"
	}
	if s.flags.verify {
		how += ", verified"
	}
	s.out.heading(fmt.Sprintf("%v %s: %s", s.server, how, fmt.Sprintf(what, args...)))
}

// finish closes the client and prints its report, whatever became of the tests.
func (s *session) finish() {
	s.Close()
	report := s.Report()
	s.sum.setReport(report)
	if s.sum.Sent > 0 || s.sum.Received > 0 {
		s.out.printReport(report, s.sum.limitJSON)
	}
}
