package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

// serveBacklog is how many lines may wait for a slow reader of the output. More
// are left out, so that it never holds up a client.
const serveBacklog = 4096

type serveFlags struct {
	endpointFlags
	memory int64
	quiet  bool
}

func serveCommand(out *printer) *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:   "serve [ADDR]",
		Short: "Answer clients",
		Long: `Serve answers many clients at once on one UDP port, until Ctrl-C. ADDR is a port,
a host or both; the default is :7471. Clients choose their own tests. Without
--secret-file, anyone who can reach the port may run one.`,
		Example: "  rxdping serve\n  rxdping serve --secret-file secret 192.0.2.1:9000",
		Args:    takes(0, 1, "at most one address, such as :7471"),
		RunE: func(cmd *cobra.Command, args []string) error {
			return f.serve(cmd.Context(), out, append(args, "")[0])
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	f.register(flags)
	f.registerInterfaces(flags)
	flags.Var(value[int64]{&f.memory, "SIZE", func(s string) (int64, error) { return parseSize(s, 1<<20, 1<<40) }},
		"max-memory", "what all tests together may take (default 1GiB)")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "print no line for each test")
	out.register(flags)
	return cmd
}

type listeningJSON struct {
	Addr      string `json:"addr"`
	Link      string `json:"link"`
	Fallback  string `json:"link_fallback,omitempty"`
	Wire      string `json:"wire"`
	Encrypted bool   `json:"encrypted"`
}

type testJSON struct {
	Peer    string    `json:"peer"`
	Mode    diag.Mode `json:"mode,omitempty"`
	Op      diag.Op   `json:"op,omitempty"`
	Size    int       `json:"size"`
	Seconds float64   `json:"seconds"`
	countsJSON
	*troubleJSON
	Error string `json:"error,omitempty"`
}

func (f *serveFlags) serve(ctx context.Context, out *printer, arg string) error {
	defer f.close()
	cfg, err := f.open(out)
	if err != nil {
		return err
	}
	if cfg.Addr, err = f.listenAddress(ctx, arg, f.iface); err != nil {
		return err
	}
	if cfg.Driver, err = f.tap(out, cfg.Driver); err != nil {
		return err
	}
	var served servedJSON
	unprinted := 0
	lines := make(chan diag.Served, serveBacklog)
	server, err := diag.Listen(diag.ServerConfig{Endpoint: cfg, Memory: f.memory, OnTest: func(t diag.Served) {
		if served.Tests++; t.Err != nil {
			served.Failed++
		}
		select {
		case lines <- t:
		default:
			unprinted++
		}
	}})
	if err != nil {
		return err
	}
	f.printListening(out, server)

	start := time.Now()
	go func() {
		defer close(lines)
		err = server.Serve(ctx)
	}()
	for t := range lines {
		if !f.quiet {
			out.printServed(t)
		}
	}
	if unprinted > 0 && !f.quiet {
		out.warnf("%d tests have no line, because the output was read too slowly", unprinted)
	}

	err = errors.Join(err, f.close())
	report := server.Report()
	out.printf("\n")
	out.field("tests", "%d, of which %d failed or were refused", served.Tests, served.Failed)
	out.printReport(report, nil)
	sum := summaryJSON{Seconds: seconds(time.Since(start)), servedJSON: &served}
	sum.setReport(report)
	out.summary(sum, err)
	return err
}

func (f *serveFlags) printListening(out *printer, server *diag.Server) {
	link, how := server.Link(), f.wire+" wire"
	if f.secretFiles != nil {
		how += ", encrypted"
	}
	out.printf("listening on %v over %s, %s\n", link.LocalAddr, describeLink(link), how)
	if link.Fallback != "" {
		out.field("fallback", "%s", diag.Printable(link.Fallback))
	}
	out.event("listening", listeningJSON{link.LocalAddr.String(), link.Name, link.Fallback, f.wire, f.secretFiles != nil})
}

func (p *printer) printServed(t diag.Served) {
	text := "bad request"
	if t.Test != (diag.Test{}) {
		text = fmt.Sprintf("%s, %s of %s", strings.ReplaceAll(string(t.Test.Mode), "_", " "), t.Test.Op, sizeText(t.Test.Size))
	}
	if t.Elapsed > 0 {
		text += fmt.Sprintf(", %s, %s", decode.Duration(t.Elapsed), decode.Count(t.Counters.Retransmits, "resend"))
	}
	if t.Err != nil {
		text += ": " + p.paint(red, errorText(t.Err))
	}
	p.printf("%v: %s\n", t.Client, text)
	p.event("test", testJSON{
		t.Client.String(), t.Test.Mode, t.Test.Op, t.Test.Size, seconds(t.Elapsed),
		countsJSON{t.Issued, t.Received, t.Corrupt}, newTroubleJSON(t.Counters), errorText(t.Err),
	})
}
