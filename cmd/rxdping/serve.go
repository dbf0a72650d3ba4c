package main

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/udpx"
)

// endpointMemory is what a server takes beside its tests.
const endpointMemory = 256 << 20

type serveFlags struct {
	endpointFlags
	diag.ServerConfig
	quiet   bool
	metrics string
}

func serveCommand(out *printer) *cobra.Command {
	f := serveFlags{ServerConfig: diag.ServerConfig{MaxTime: diag.DefaultMaxTime}}
	cmd := &cobra.Command{
		Use:   "serve [ADDR]",
		Short: "Answer clients",
		Long: `Serve answers many clients at once on one UDP port, until Ctrl-C. ADDR is a
port, a host or both; the default is :7471. Clients choose their own tests.
Anyone who can reach the port may run one, unless --secret-file or --cert admits
only holders of the secret or of a certificate. They can also ask for a mesh.`,
		Example: "  rxdping serve\n  rxdping serve --secret-file secret 192.0.2.1:9000",
		Args:    takes(0, 1, "at most one address, such as :7471"),
		RunE: func(cmd *cobra.Command, args []string) error {
			return f.serve(cmd.Context(), out, append(args, "")[0])
		},
	}
	flags := cmd.Flags()
	f.register(flags)
	f.registerInterfaces(flags)
	flags.Var(value[int64]{&f.Memory, "SIZE", func(s string) (int64, error) { return parseSize(s, 1<<20, 1<<40) }},
		"max-memory", "what all tests together may take; one host gets half (default 1GiB)")
	flags.Var(durationValue(&f.MaxTime, time.Second), "max-time", "the longest that a test may run")
	flags.Var(textValue(&f.metrics, "ADDR", "a TCP address, such as :9471"), "metrics", "serve Prometheus metrics over HTTP, at ADDR/metrics")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "print no line for each test; refused clients still get one")
	return cmd
}

type listeningJSON struct {
	Addr      string `json:"addr"`
	Link      string `json:"link"`
	Fallback  string `json:"link_fallback,omitempty"`
	Wire      string `json:"wire"`
	Encrypted bool   `json:"encrypted"`
	Version   string `json:"version"`
	Metrics   string `json:"metrics,omitempty"`
}

func (f *serveFlags) serve(ctx context.Context, out *printer, arg string) (err error) {
	f.Endpoint, err = f.open(out)
	if err != nil {
		return err
	}
	f.Endpoint.Addr, err = f.listenAddress(ctx, arg, f.iface)
	if err != nil {
		return fmt.Errorf("address %q: %w", arg, err)
	}
	f.MeshDriver = f.sockets(f.iface)
	// Left alone, the collector would let the heap grow to twice what the tests may take.
	defer limitHeap(cmp.Or(f.Memory, diag.DefaultMemory) + endpointMemory)()
	log := &serveLog{out: out, quiet: f.quiet, lines: make(chan func(), logBacklog)}
	f.Log = log.add
	var scrapes net.Listener
	if f.metrics != "" {
		scrapes, err = listenForMetrics(f.metrics)
		if err != nil {
			return fmt.Errorf("--metrics: %w", err)
		}
		defer scrapes.Close()
	}
	server, err := diag.Listen(f.ServerConfig)
	if err != nil {
		return err
	}
	if scrapes != nil {
		f.metrics = scrapes.Addr().String()
		go serveMetrics(scrapes, server.Endpoint())
	}
	f.printListening(out, server.Report().Link)
	if addr := server.Endpoint().LocalAddr(); !f.encrypted() && !addr.Addr().IsLoopback() && f.link != "shm" {
		out.warnf("anyone who can reach UDP port %d can run tests, and so fill this host's link; --secret-file or --cert admits only your clients", addr.Port())
	}

	go func() {
		defer close(log.lines)
		err = server.Serve(ctx)
	}()
	for printLine := range log.lines {
		printLine()
	}
	if n := log.omitted.Load(); n > 0 {
		out.warnf("%d lines were left out, because the output was read too slowly", n)
	}

	report := server.Report()
	out.printf("\n")
	out.field("tests", "%d, of which %d failed or were refused", log.served.Tests, log.served.Failed)
	out.printReport(report, nil)
	out.sum.servedJSON = &log.served
	out.sum.setReport(report)
	return err
}

func (f *serveFlags) printListening(out *printer, link udpx.LinkInfo) {
	text := fmt.Sprintf("rxdping %s listening on %v over %s, %s wire", diag.Version(), link.LocalAddr, describeLink(link), f.wire)
	if f.encrypted() {
		text += ", encrypted"
	}
	if f.metrics != "" {
		text += "; metrics at http://" + f.metrics + "/metrics"
	}
	if link.Fallback != "" {
		text += "; fallback: " + diag.Printable(link.Fallback)
	}
	out.printLogLine(time.Now(), text, "listening", listeningJSON{
		link.LocalAddr.String(), link.Name, link.Fallback, f.wire, f.encrypted(), diag.Version(), f.metrics,
	})
}
