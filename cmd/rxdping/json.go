package main

import (
	"time"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

// These are the groups of keys in --json, which docs/rxdping.md promises to
// scripts: add to them, and never rename. The same goes for the results of package
// diag. A group that is nil is left out.

// stampJSON starts every object.
type stampJSON struct {
	Type      string `json:"type"`
	Time      string `json:"time"`
	LocalHost string `json:"local_host"`
}

type summaryJSON struct {
	Version       string `json:"version"`
	ServerVersion string `json:"server_version,omitempty"`
	*setupJSON
	Link         string       `json:"link,omitempty"`
	LinkFallback string       `json:"link_fallback,omitempty"`
	Seconds      diag.Seconds `json:"seconds,omitempty"`
	*diag.Counts
	*diag.Times
	*diag.Rate
	*diag.Limit
	*diag.Load
	*diag.Trouble
	*endsJSON
	*servedJSON
	*hostsJSON
	*meshJSON
	Interfaces int    `json:"interfaces,omitempty"`
	Secret     string `json:"secret,omitempty"`
	Error      string `json:"error,omitempty"`
}

type setupJSON struct {
	Peer      string  `json:"peer"`
	Op        diag.Op `json:"op"`
	Wire      string  `json:"wire"`
	Encrypted bool    `json:"encrypted"`
	Verify    bool    `json:"verify"`
}

type startJSON struct {
	*setupJSON
	Link    string `json:"link"`
	Version string `json:"version"`
}

type endsJSON struct {
	Packets      uint64            `json:"packets"`
	Server       *serverJSON       `json:"server,omitempty"`
	Paths        []pathJSON        `json:"paths,omitempty"`
	LinkCounters map[string]uint64 `json:"link_counters,omitempty"`
}

// serverJSON is the server's part of the totals.
type serverJSON struct {
	Link string `json:"link"`
	diag.Trouble
}

type pathJSON struct {
	Rail       int         `json:"rail"`
	Remote     string      `json:"remote"`
	Up         bool        `json:"up"`
	RTT        diag.Micros `json:"rtt_us"`
	MaxPayload int         `json:"max_payload"`
	BytesSent  uint64      `json:"bytes_sent"`
	Fallback   string      `json:"fallback,omitempty"`
}

type servedJSON struct {
	Tests  int `json:"tests"`
	Failed int `json:"failed_tests"`
}

func (s *summaryJSON) setReport(r diag.Report) {
	s.Link, s.LinkFallback, s.Trouble = r.Link.Name, r.Link.Fallback, new(r.Total())
	s.ServerVersion = r.ServerVersion
	s.endsJSON = &endsJSON{Packets: r.Client.Packets, LinkCounters: r.Extra}
	if r.Server != nil {
		s.Server = &serverJSON{r.Server.Link, r.Server.Trouble}
	}
	for _, p := range r.Paths {
		s.Paths = append(s.Paths, pathJSON{p.Rail, p.Remote.String(), p.Up, diag.InMicros(p.RTT), p.MaxPayload, p.BytesSent, p.Fallback})
	}
}

// timeText gives a time in RFC 3339's form, in UTC so that the logs of many hosts sort together.
func timeText(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }
