package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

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
	like := cmd.SuggestionsFor(args[0])
	if args[0] == "version" {
		like = []string{"--version"}
	}
	if len(like) == 0 {
		return ""
	}
	return fmt.Sprintf("; did you mean \"rxdping %s\"?", like[0])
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
		return fmt.Errorf("unknown command %q%s\nif it is a host, run \"rxdping ping %s\"", args[0], hint, diag.Printable(args[0]))
	}
	return nil
}

// unanswered reports whether a test failed without one packet coming back.
func unanswered(err error, r diag.Report) bool {
	return errors.As(err, new(diag.PeerError)) && !r.Answered()
}

// serveAdvice says what to check when a server does not answer.
func (f *endpointFlags) serveAdvice(server netip.AddrPort) string {
	command := "rxdping serve"
	if server.Port() != diag.DefaultPort {
		command += fmt.Sprint(" ", server.Port())
	}
	if f.link == "shm" {
		return fmt.Sprintf("is %q running? The server needs --link shm too", command)
	}
	return fmt.Sprintf("is %q running on %v, and UDP port %d open?", command, server.Addr(), server.Port())
}
