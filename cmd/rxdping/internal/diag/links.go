package diag

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// A Wrapper is a driver that puts something round the links of another, or round sockets if that is nil.
type Wrapper struct {
	Inner udpx.Driver
	Wrap  func(udpx.Link) udpx.Link
}

// Open opens a link and wraps it.
func (w Wrapper) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	link, err := cmp.Or[udpx.Driver](w.Inner, udpx.Sockets{}).Open(cfg)
	if err != nil {
		return nil, err
	}
	return w.Wrap(link), nil
}

// Lossy returns a driver whose links lose each datagram that they send with the
// given probability.
func Lossy(inner udpx.Driver, probability float64) udpx.Driver {
	if probability == 0 {
		return inner
	}
	return filtered(inner, func(_ netip.AddrPort, train []byte, size int) (kept int) {
		for datagram := range slices.Chunk(train, size) {
			if rand.Float64() >= probability {
				kept += copy(train[kept:], datagram)
			}
		}
		return kept
	})
}

// A filter sees each train before it is sent, and returns how many of its bytes are to go.
type filter func(to netip.AddrPort, train []byte, size int) (kept int)

func filtered(inner udpx.Driver, f filter) udpx.Driver {
	return Wrapper{inner, func(l udpx.Link) udpx.Link { return &filterLink{Link: l, filter: f} }}
}

type filterLink struct {
	udpx.Link
	filter filter

	// These describe the last reservation.
	room []byte
	peer netip.AddrPort
	size int
}

func (l *filterLink) Unwrap() udpx.Link { return l.Link }

func (l *filterLink) Reserve(r *udpx.Route, size int) []byte {
	l.room, l.peer, l.size = l.Link.Reserve(r, size), r.Peer, size
	return l.room
}

func (l *filterLink) Commit(t udpx.Train) {
	t.Len = l.filter(l.peer, l.room[:t.Len], l.size)
	if t.Len > 0 { // Rxdping sends no empty datagram.
		l.Link.Commit(t)
	}
}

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

// A refusalWatcher reports the refusals that rxd sends, which rxd itself only counts.
// It is also rxd's log, since the reason for a failed TLS handshake travels encrypted.
// Rxd logs that under the lock with which it uses the link.
type refusalWatcher struct {
	slog.Handler
	report      func(event any)
	reported    map[Refusal]bool
	periodStart time.Time
}

func (w *refusalWatcher) sent(to netip.AddrPort, train []byte, _ int) int {
	var h wire.Header
	if len(train) == wire.HeaderLen && h.Parse(train) == nil && h.Type == wire.TypeRefuse {
		code := wire.Refusal(h.Number)
		w.reportIfNew(Refusal{Client: to, Reason: cmp.Or(refusalReasons[code], "the client was told that "+code.String())}, time.Now())
	}
	return len(train)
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

func (*refusalWatcher) Enabled(_ context.Context, l slog.Level) bool { return l == slog.LevelWarn }

func (w *refusalWatcher) Handle(_ context.Context, record slog.Record) error {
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
		w.reportIfNew(r, record.Time)
	}
	return nil
}
