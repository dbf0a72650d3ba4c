// Rxdping tests a network with rxd, as ping and iperf3 do with ICMP and TCP,
// and shows what a reliable layer hides: resends, drops, and what limited the
// rate. See docs/rxdping.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/decode"
)

// Exit codes.
const (
	exitPeer  = 1 // a diag.PeerError: the peer did not answer, or data did not verify
	exitLocal = 2 // usage and local errors
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C kills
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// run is the whole program, and returns its exit code.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	out := newPrinter(stdout, stderr)
	root := rootCommand(out)
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetOut(stdout)
	root.SetErr(stderr)
	if len(args) == 0 {
		fmt.Fprint(stderr, root.Long, "\n\n", root.UsageString())
		return exitLocal
	}
	err := root.ExecuteContext(ctx)
	// A bad flag may have stopped the parser short of --json.
	out.json = out.json || err != nil && slices.Contains(args, "--json")
	err = out.finish(err)
	if err == nil {
		return 0
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		out.complain("rxdping: ", line)
	}
	if errors.As(err, new(diag.PeerError)) {
		return exitPeer
	}
	return exitLocal
}

func rootCommand(out *printer) *cobra.Command {
	root := pingCommand(out)
	root.Use = "rxdping HOST[:PORT]..."
	root.Long = `Rxdping tests a network with rxd, reliable datagrams over UDP. Every result also
shows what reliability hides: resends, drops, and what limited the rate.

Run "rxdping serve" on one host, and the tests on another. Given only hosts,
rxdping pings them.`
	root.Example = `  rxdping demo
  rxdping serve
  rxdping -c 5 192.0.2.1
  rxdping bw -t 10 192.0.2.1`
	root.SilenceErrors, root.SilenceUsage, root.SuggestionsMinimumDistance = true, true, 2
	root.SetFlagErrorFunc(flagError)
	root.SetUsageTemplate(strings.ReplaceAll(root.UsageTemplate(), ".FlagUsages ", fmt.Sprintf(".FlagUsagesWrapped %d ", decode.Columns)))
	root.Version = diag.Version()
	root.Flags().Bool("version", false, "print the version") // cobra's own flag would take -v too
	root.SetVersionTemplate(fmt.Sprintf("rxdping {{.Version}} (%s %s/%s)\n", runtime.Version(), runtime.GOOS, runtime.GOARCH))

	root.AddCommand(
		demoCommand(out), serveCommand(out), pingCommand(out), latCommand(out),
		streamCommand(out, "bw", "Measure how fast data arrives", largeSize, "-t 30 --bidir --verify --op write"),
		streamCommand(out, "rate", "Measure small messages per second", smallSize, "--op atomic"),
		meshCommand(out), infoCommand(out), decodeCommand(out), pingpongCommand(out), keygenCommand(out),
	)
	for _, cmd := range append([]*cobra.Command{root}, root.Commands()...) {
		if flags := cmd.Flags(); flags.Lookup("json") == nil {
			flags.SortFlags = false
			flags.BoolVar(&out.json, "json", false, "print a JSON object per line")
		}
	}
	return root
}

func flagError(cmd *cobra.Command, err error) error {
	if bad, ok := errors.AsType[*pflag.InvalidValueError](err); ok && bad.GetFlag().Value.Type() != "bool" {
		names := fmt.Sprintf("-%s/--%s", bad.GetFlag().Shorthand, bad.GetFlag().Name)
		return fmt.Errorf("%s %q: %w", strings.TrimPrefix(names, "-/"), bad.GetValue(), bad.Unwrap())
	}
	return fmt.Errorf("%w (see %q)%s", err, cmd.CommandPath()+" --help", suggestion(cmd, cmd.Flags().Args()))
}

// takes checks the number of arguments, which it describes as what.
func takes(least, most int, what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return fmt.Errorf("%s needs %s (see %q)", cmd.Name(), what, cmd.CommandPath()+" --help")
		case len(args) > most:
			return fmt.Errorf("%s takes %s, and got %q", cmd.Name(), what, args)
		}
		return nil
	}
}

// limitHeap sets a soft limit unless the user has, and returns a function that undoes that.
func limitHeap(bytes int64) (undo func()) {
	if os.Getenv("GOMEMLIMIT") != "" {
		bytes = -1 // This leaves the limit as it is.
	}
	before := debug.SetMemoryLimit(bytes)
	return func() { debug.SetMemoryLimit(before) }
}

// typoLookupTime is all that a name gets to resolve if it looks like a command.
// A host may really be called "server" or "db", and a local name resolves well
// within this. It is the look-up of a name that does not exist that takes seconds.
const typoLookupTime = 200 * time.Millisecond

// suggestion returns the end of an error, if the first argument resembles a command.
// Only the root has commands, and it takes a mistyped one for a host.
func suggestion(cmd *cobra.Command, args []string) string {
	if cmd.HasParent() || len(args) == 0 || args[0] == "" || strings.ContainsAny(args[0], ".:") {
		return ""
	}
	switch like := cmd.SuggestionsFor(args[0]); {
	case args[0] == "version":
		return `; did you mean "rxdping --version"?`
	case len(like) > 0:
		return fmt.Sprintf(`; did you mean "rxdping %s"?`, like[0])
	}
	return ""
}

// checkNotMistyped fails if the first argument looks like a command, and is not a host.
func (f family) checkNotMistyped(cmd *cobra.Command, args []string) error {
	hint := suggestion(cmd, args)
	if hint == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), typoLookupTime)
	defer cancel()
	if _, err := f.resolve(ctx, address{name: args[0]}, ""); err != nil {
		return fmt.Errorf("unknown command %q%s\nif it is a host, run \"rxdping ping %s\"", args[0], hint, args[0])
	}
	return nil
}
