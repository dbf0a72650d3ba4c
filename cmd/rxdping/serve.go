package main

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/metrics"
	"github.com/udpfab/udpfab/rxd"
)

// endpointMemory is what a server takes beside its tests.
const endpointMemory = 256 << 20

type serveFlags struct {
	endpointFlags
	diag.ServerConfig
	quiet   bool
	metrics string

	// The log goes through lines to the goroutine that prints it.
	served  servedJSON
	lines   chan func()
	omitted atomic.Int64
}

func serveCommand(out *printer) *cobra.Command {
	f := &serveFlags{lines: make(chan func(), logBacklog)}
	f.out, f.MaxTime, f.Log = out, diag.DefaultMaxTime, f.log
	cmd := &cobra.Command{
		Use:   "serve [ADDR]",
		Short: "Answer clients",
		Long: `Serve answers many clients at once on one UDP port, until Ctrl-C. ADDR is a
port, a host or both; the default is :7471. Clients choose their own tests.
Anyone who can reach the port may run one, unless --secret-file or --cert admits
only holders of the secret or of a certificate. They can also ask for a mesh.`,
		Example: "  rxdping serve\n  rxdping serve --secret-file secret 192.0.2.1:9000",
		Args:    takes(0, 1, "at most one address, such as :7471"),
		RunE:    func(cmd *cobra.Command, args []string) error { return f.serve(cmd.Context(), append(args, "")[0]) },
	}
	flags := cmd.Flags()
	f.register(flags)
	f.registerInterfaces(flags)
	flags.Var(sizeValue(&f.Memory, 1<<20, 1<<40), "max-memory", "what all tests together may take; one host gets half (default 1GiB)")
	flags.Var(durationValue(&f.MaxTime, time.Second, maxDuration), "max-time", "the longest that a test may run")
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

func (f *serveFlags) serve(ctx context.Context, arg string) (err error) {
	f.Endpoint, err = f.open()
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
	var scrapes net.Listener
	if f.metrics != "" {
		scrapes, err = net.Listen("tcp", number.ReplaceAllString(f.metrics, ":$0")) // A number alone is a port.
		if err != nil {
			return fmt.Errorf("--metrics: %w", err)
		}
		defer scrapes.Close()
	}
	server, err := diag.Listen(f.ServerConfig)
	if err != nil {
		return err
	}
	out, link := f.out, server.Report().Link
	text := fmt.Sprintf("rxdping %s listening on %v over %s%s", diag.Version(), link.LocalAddr, describeLink(link), f.describeWire())
	if scrapes != nil {
		f.metrics = scrapes.Addr().String()
		text += "; metrics at http://" + f.metrics + "/metrics"
		go serveMetrics(scrapes, server.Endpoint())
	}
	if link.Fallback != "" {
		text += "; fallback: " + diag.Printable(link.Fallback)
	}
	f.logLine(text, "listening", listeningJSON{link.LocalAddr.String(), link.Name, link.Fallback, f.wire, f.encrypted(), diag.Version(), f.metrics})()
	if !f.encrypted() && !link.LocalAddr.Addr().IsLoopback() && f.link != "shm" {
		out.warnf("anyone who can reach UDP port %d can run tests, and so fill this host's link; --secret-file or --cert admits only your clients", link.LocalAddr.Port())
	}

	go func() {
		defer close(f.lines)
		err = server.Serve(ctx)
	}()
	for printLine := range f.lines {
		printLine()
	}
	if n := f.omitted.Load(); n > 0 {
		out.warnf("%d lines were left out, because the output was read too slowly", n)
	}

	out.printf("\n")
	out.field("tests", "%d, of which %d failed or were refused", f.served.Tests, f.served.Failed)
	out.printReport(server.Report(), nil)
	out.sum.servedJSON = &f.served
	out.sum.setReport(server.Report())
	return err
}

// logBacklog is how many lines may wait for a slow reader of the output. More
// are left out, so that the reader never holds up a client.
const logBacklog = 4096

// verdicts go by whether it was the client that ended a handshake.
var verdicts = map[bool]string{false: "refused: ", true: "the client gave up: "}

// log takes an event of the server's.
func (f *serveFlags) log(event any) {
	var kind, text string
	switch e := event.(type) {
	case diag.Served:
		f.served.Tests++
		kind, text = "test", fmt.Sprintf("%v: %s", e.Client, describeTest(e))
		if e.Error != "" {
			f.served.Failed++
			text += ": " + f.out.paint(red, e.Error)
		}
	case diag.MeshServed:
		kind, text = "mesh_request", fmt.Sprintf("%v: mesh, pinged %s", e.Client, decode.Count(e.Peers, "server"))
	case diag.Refusal:
		kind, text = "refused", fmt.Sprintf("%v: %s", e.Client, f.out.paint(red, verdicts[e.GaveUp]+e.Reason))
	}
	if f.quiet && kind != "refused" {
		return
	}
	select {
	case f.lines <- f.logLine(text, kind, event):
	default:
		f.omitted.Add(1)
	}
}

// logLine returns a function that prints a line with the present time.
func (f *serveFlags) logLine(text, kind string, fields any) func() {
	now := time.Now()
	return func() {
		f.out.printf("%s %s %s\n", timeText(now), diag.Printable(f.out.localHost), text)
		f.out.eventAt(now, kind, fields)
	}
}

func describeTest(t diag.Served) string {
	if t.Mode == "" {
		return "bad request"
	}
	text := fmt.Sprintf("%s, %s of %s", strings.ReplaceAll(string(t.Mode), "_", " "), t.Op, sizeText(t.Size))
	if t.Seconds == 0 { // It was refused.
		return text
	}
	return fmt.Sprintf("%s, %v, %s", text, t.Seconds, decode.Count(t.Retransmits, "resend"))
}

// serveMetrics answers Prometheus at /metrics until l is closed.
func serveMetrics(l net.Listener, ep *rxd.Endpoint) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(ep))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	const patience = 10 * time.Second
	server := http.Server{Handler: mux, ReadTimeout: patience, WriteTimeout: patience}
	_ = server.Serve(l) // It fails only once l has closed.
	_ = server.Close()
}
