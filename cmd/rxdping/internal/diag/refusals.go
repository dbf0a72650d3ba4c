package diag

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// A Refusal says that the server would not open a session with a client,
// or run a mesh for it.
type Refusal struct {
	Client netip.AddrPort `json:"peer"`
	Reason string         `json:"reason"`
	GaveUp bool           `json:"-"` // it was the client that ended the TLS handshake
}

// refusalReasons speak from the server's side, where rxd's errors speak from the client's.
var refusalReasons = map[wire.Refusal]string{
	wire.RefusedVersion:     "it speaks another version of the protocol",
	wire.RefusedWire:        "it uses the other --wire",
	wire.RefusedFull:        "the server has too many clients",
	wire.RefusedByPolicy:    "its host has too many clients",
	wire.RefusedClosing:     "the server is stopping",
	wire.RefusedNeedsSecret: "it has no secret",
	wire.RefusedHasNoSecret: "it has a secret, and the server has none",
	wire.RefusedWrongSecret: "it has another secret",

	wire.RefusedNeedsCertificate: "it has no certificate",
	wire.RefusedHasNoCertificate: "it has a certificate, and the server has none",
	wire.RefusedUsesSecret:       "it has a certificate, and the server has a secret",
}

// A client repeats its opening, and anyone can forge one. So each refusal is
// reported once in a refusalPeriod, and only the first maxRefusals of them.
const (
	refusalPeriod = 10 * time.Second
	maxRefusals   = 256
)

// A refusalWatcher is a link that reports the refusals that rxd sends on it.
// Rxd itself only counts them, without their addresses.
type refusalWatcher struct {
	udpx.Link
	report func(event any)

	// These describe the last reservation.
	room []byte
	peer netip.AddrPort

	reported    map[Refusal]bool
	periodStart time.Time
}

func (w *refusalWatcher) Unwrap() udpx.Link { return w.Link }

func (w *refusalWatcher) Reserve(r *udpx.Route, size int) []byte {
	w.room, w.peer = w.Link.Reserve(r, size), r.Peer
	return w.room
}

func (w *refusalWatcher) Commit(t udpx.Train) {
	var h wire.Header
	if t.Len == wire.HeaderLen && h.Parse(w.room[:t.Len]) == nil && h.Type == wire.TypeRefuse {
		code := wire.Refusal(h.Number)
		reason := cmp.Or(refusalReasons[code], "the client was told that "+code.String())
		w.reportIfNew(Refusal{Client: w.peer, Reason: reason}, time.Now())
	}
	w.Link.Commit(t)
}

func (w *refusalWatcher) reportIfNew(r Refusal, now time.Time) {
	if now.Sub(w.periodStart) >= refusalPeriod {
		w.reported, w.periodStart = make(map[Refusal]bool), now
	}
	if !w.reported[r] && len(w.reported) < maxRefusals {
		w.reported[r] = true
		w.report(r)
	}
}

// A handshakeWatcher is a log that reports failed TLS handshakes as refusals. Their
// reasons travel encrypted, so the link cannot tell. Rxd logs them under the lock
// with which it uses the link.
type handshakeWatcher struct {
	slog.Handler
	refusals *refusalWatcher
}

func (handshakeWatcher) Enabled(_ context.Context, level slog.Level) bool {
	return level == slog.LevelWarn
}

func (w handshakeWatcher) Handle(_ context.Context, record slog.Record) error {
	var r Refusal
	for attr := range record.Attrs {
		switch v := attr.Value.Any().(type) {
		case netip.AddrPort:
			r.Client = v
		case error:
			alert, ok := errors.AsType[*net.OpError](v) // This is how package tls reports the other end's alert.
			r.Reason, r.GaveUp = v.Error(), ok && alert.Op == "remote error"
		}
	}
	if r.Client.IsValid() && r.Reason != "" {
		w.refusals.reportIfNew(r, record.Time)
	}
	return nil
}
