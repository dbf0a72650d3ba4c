// Package inspect lists the sessions, connections and running calls of a process over HTTP.
//
//	mux.Handle("/debug/udpfab", inspect.Handler())
//
// The page shows the addresses of peers and the names of methods, so mount it where
// you would mount net/http/pprof. docs/operating.md explains its columns.
package inspect

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/udpfab/udpfab/internal/observe"
	_ "github.com/udpfab/udpfab/rxd" // It sets observe.List.
)

// Handler returns a handler that lists every session of the process, each with its connections or
// calls. It answers with a table in plain text, or with JSON if the query has format=json or
// the request accepts application/json.
func Handler() http.Handler { return http.HandlerFunc(serve) }

func serve(w http.ResponseWriter, r *http.Request) {
	format := r.URL.Query().Get("format")
	if format == "" && strings.Contains(r.Header.Get("Accept"), "application/json") {
		format = "json"
	}
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	// A write fails only if the client has gone.
	switch format {
	case "json":
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(map[string][]observe.Session{"sessions": observe.List()})
	case "", "text":
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_ = writeTable(w, observe.List())
	default:
		http.Error(w, fmt.Sprintf("the format is %+q, and must be text or json", format), http.StatusBadRequest)
	}
}

func writeTable(w io.Writer, sessions []observe.Session) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "KIND\tSTATE\tLIMIT\tRTT\tWINDOW\tSENT\tRECEIVED\tUNREAD\tRESENDS\tWHAT")
	for _, s := range sessions {
		row := func(kind, state string, f observe.Flow, unread uint64, what string) {
			fmt.Fprintf(table, "%s\t%s\t%s\t%v\t%d\t%d\t%d\t%d\t%d\t%s\n",
				kind, state, cmp.Or(f.Limit, "-"), duration(s.RTT), f.Window, f.Sent, f.Received, unread, f.Resends, what)
		}
		what := fmt.Sprintf("%s %v > %v", s.Service, s.Local, s.Remote)
		if s.Unanswered > 0 {
			what += fmt.Sprintf(", unanswered for %v", duration(s.Unanswered))
		}
		var unread uint64
		for _, stream := range s.Streams {
			unread += stream.Unread
		}
		row("session", s.State, s.Flow, unread, what)
		for _, stream := range s.Streams {
			what := stream.Side
			if stream.Kind == observe.KindCall {
				what += fmt.Sprintf(" %+q for %v", stream.Method, duration(stream.Age))
			} else if stream.Local.IsValid() {
				what += fmt.Sprintf(" %v > %v", stream.Local, stream.Remote)
			}
			row("  "+stream.Kind, stream.State, stream.Flow, stream.Unread, what)
		}
	}
	return table.Flush()
}

func duration(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second)).Round(time.Microsecond)
}
