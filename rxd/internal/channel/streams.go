package channel

import (
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
)

// A Multiplexer is a Conn that can carry streams.
type Multiplexer interface {
	mux.Carrier
	// Carry gives the session its streams, before any packet of data.
	Carry(*mux.Set)
	// IsPrivate reports whether the session stands beside any others with its
	// address, and ends when it has had no streams for a while.
	IsPrivate() bool

	// The methods below are for a session that has opened.

	// PeerService returns what the peer uses streams for.
	PeerService() wire.Service
	// LocalAddr returns our address as the peer uses it. It is unset if the link cannot tell.
	LocalAddr() netip.Addr
	// Unanswered returns how long the peer has owed an ack, beyond what the path takes.
	Unanswered(now clock.Instant) time.Duration
}

// A PrivateDialer is a Carrier that has private sessions.
type PrivateDialer interface {
	// DialPrivate is Dial for a private session. The caller may have others with that address.
	DialPrivate(to Address, h Handler) Conn
}
