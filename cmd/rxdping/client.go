package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

// A client has the flags of the commands that run a test, and then the open client.
type client struct {
	endpointFlags
	sizes []int
	test  diag.Test // as far as the flags describe it
	cfg   diag.ClientConfig
	noun  string // for what the test counts
	*diag.Client
}

func newClient(out *printer) *client {
	return &client{
		endpointFlags: endpointFlags{out: out},
		test:          diag.Test{Mode: diag.Forward, Op: diag.Send},
		cfg:           diag.ClientConfig{Timeout: 5 * time.Second, Flows: 1},
	}
}

// register adds the flags that the demo has too.
func (c *client) register(flags *pflag.FlagSet, sizeHelp string) {
	flags.VarP(value[[]int]{&c.sizes, "SIZE", parseSizes}, "size", "s", sizeHelp)
	flags.Var(choiceValue(&c.test.Op, diag.Ops...), "op", "the operation: "+oneOf(diag.Ops))
	flags.BoolVar(&c.test.Verify, "verify", false, "check every byte that arrives")
	flags.BoolVar(&c.cfg.Datagram, "dgram", false, "send bare datagrams, with no reliability")
	c.endpointFlags.register(flags)
}

// command returns a command that runs test against the host in its argument.
func (c *client) command(sizeHelp string, test func(context.Context) error) *cobra.Command {
	cmd := &cobra.Command{
		Args:    takes(1, 1, "one host, such as 192.0.2.1 or [::1]:7471"),
		PreRunE: c.checkFlags,
		RunE:    func(cmd *cobra.Command, args []string) error { return c.run(cmd.Context(), args[0], test) },
	}
	c.register(cmd.Flags(), sizeHelp)
	c.registerInterfaces(cmd.Flags())
	cmd.Flags().VarP(durationValue(&c.cfg.Timeout, time.Millisecond, maxDuration), "timeout", "W", "how long to wait for an answer")
	return cmd
}

// run runs test against one host.
func (c *client) run(ctx context.Context, host string, test func(context.Context) error) error {
	server, err := c.lookUp(ctx, host, c.iface, c.cfg.Timeout)
	if err != nil {
		return fmt.Errorf("host %q: %w", host, err)
	}
	c.cfg.Endpoint, err = c.open()
	if err != nil {
		return err
	}
	err = c.measure(ctx, server, test)
	if c.Silent(err) {
		return fmt.Errorf("%w\n%s", err, c.serveAdvice(server.Addr))
	}
	return err
}

func (c *client) dial(server diag.Target) (*diag.Client, error) {
	cfg := c.cfg
	cfg.Server = server
	if c.rails == nil {
		cfg.Endpoint.Addr = diag.ClientAddress(server.Addr.Addr())
	}
	return diag.Dial(cfg)
}

// measure opens the client for test, and prints its report whatever became of that.
func (c *client) measure(ctx context.Context, server diag.Target, test func(context.Context) error) (err error) {
	c.Client, err = c.dial(server)
	if err != nil {
		return err
	}
	c.noun = nouns[c.test.Op]
	sum := &c.out.sum
	sum.Counts, sum.Link = new(diag.Counts), c.Report().Link.Name
	sum.setupJSON = &setupJSON{Peer: server.Addr.String(), Op: c.test.Op, Wire: c.wire, Encrypted: c.encrypted(), Verify: c.test.Verify}
	if c.cfg.Datagram {
		sum.Wire, c.noun = "dgram", "datagram"
	}
	c.out.event("start", startJSON{sum.setupJSON, sum.Link, diag.Version()})
	err = test(ctx)
	c.Close()
	sum.setReport(c.Report())
	if sum.Sent > 0 || sum.Received > 0 {
		c.out.printReport(c.Report(), sum.Limit)
	}
	return err
}

func (c *client) checkFlags(*cobra.Command, []string) error {
	outside := func(least, most int) bool {
		return slices.ContainsFunc(c.sizes, func(n int) bool { return n < least || n > most })
	}
	switch {
	case c.test.Op == diag.Atomic && outside(diag.AtomicSize, diag.AtomicSize):
		return fmt.Errorf("--op atomic is a fetch-add on %d bytes: leave out -s/--size", diag.AtomicSize)
	case !c.cfg.Datagram:
	case c.test.Op != diag.Send:
		return fmt.Errorf("--dgram can only send: --op %s needs the reliable layer", c.test.Op)
	case c.encrypted():
		return errors.New("--dgram cannot carry --secret-file or --cert: bare datagrams are not encrypted")
	case c.wire != "native":
		return errors.New("--dgram has no wire format: leave out --wire")
	case c.paths > 1 || c.rails != nil:
		return errors.New("--dgram cannot use --paths or --rails: the reliable layer does the striping")
	case outside(diag.MinDatagram, diag.MaxDatagram):
		return fmt.Errorf("-s/--size: with --dgram, want %d to %d bytes, such as 1400", diag.MinDatagram, diag.MaxDatagram)
	}
	return c.check()
}

// wholeDatagram is the most that fits an Ethernet frame over both IPv4 and IPv6.
const wholeDatagram = 1452

// sizesOr returns --size if it was given. Otherwise it returns the defaults,
// adjusted to what the operation allows.
func (c *client) sizesOr(defaults ...int) (sizes []int) {
	switch {
	case c.sizes != nil:
		return c.sizes
	case c.test.Op == diag.Atomic:
		return []int{diag.AtomicSize}
	case !c.cfg.Datagram:
		return defaults
	}
	for _, n := range defaults {
		sizes = append(sizes, min(n, wholeDatagram))
	}
	return slices.Compact(sizes)
}

// testOf returns a test whose window is --window, or as large as the two limits allow.
func (c *client) testOf(size, window, bytes int) diag.Test {
	t := c.test
	t.Size, t.Window = size, cmp.Or(t.Window, windowFor(size, window, bytes))
	return t
}

// windowFor returns the given window, or less for operations so large that it
// would cover more than the given bytes. Two always fit, so that one can be on
// its way while the other completes.
func windowFor(size, window, bytes int) int { return min(window, max(2, bytes/max(size, 1))) }

var nouns = map[diag.Op]string{
	diag.Send: "message", diag.Tagged: "tagged message", diag.Write: "write", diag.Read: "read", diag.Atomic: "fetch-add",
}

// heading says what is about to be measured.
func (c *client) heading(what string, args ...any) {
	how := c.describeWire()
	if c.test.Verify {
		how += ", verified"
	}
	c.out.heading("%v over %s%s: %s", c.out.sum.Peer, c.out.sum.Link, how, fmt.Sprintf(what, args...))
}
