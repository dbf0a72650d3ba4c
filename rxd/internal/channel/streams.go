package channel

import (
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// A StreamCarrier is a Conn that can carry streams.
type StreamCarrier interface {
	// Carry gives the session its streams, before any packet of data.
	Carry(*mux.Set)
}

// A Multiplexer is a StreamCarrier whose peer is another endpoint.
type Multiplexer interface {
	mux.Carrier
	// IsPrivate reports whether the session stands beside any others with its
	// address, and ends when it has had no streams for a while.
	IsPrivate() bool

	// KeepOpen says whether the session must last as if it had streams.
	KeepOpen(bool)
	// Flows returns the routes on which the session's packets come to the link's own port.
	Flows() []udpx.Route

	// The methods below are for a session that has opened.

	// Peer returns what the handshake has told.
	Peer() PeerInfo
	// LocalAddr returns our address as the peer uses it. It is unset if the link cannot tell.
	LocalAddr() netip.Addr
	// IsQuiet reports whether the peer has been silent, and unasked, for so long that it may have restarted.
	IsQuiet(now clock.Instant) bool
	// Unanswered returns how long the peer has owed an ack, beyond what the path takes.
	Unanswered(now clock.Instant) time.Duration
}

// PeerInfo is what a handshake tells of the peer's streams.
type PeerInfo struct {
	Service        wire.Service
	Engines        int    // over how many it can spread sessions
	Parent         uint64 // as in a Membership
	OurID, TheirID uint64
}

// A Membership asks for a session that shares the streams of another. The zero value does not.
type Membership struct {
	Parent uint64 // that session's id at the peer
	Hint   uint8  // by which the peer chooses a shard
}
