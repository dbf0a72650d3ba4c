// Package session is how packages stream and rpc attach to the sessions of an
// rxd endpoint, without any exported name.
//
// Such a layer keeps its state under the lock of the session's [Engine], and
// takes its data from inside the poll, through the streams of package mux. A
// goroutine that must wait does so in [Engine.Wait], and polls meanwhile.
package session

import (
	"context"
	"crypto/tls"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// A Layer asks for streams in the sessions of an endpoint. It is given to rxd.Open
// as Config.Driver, in place of the one that it wraps.
type Layer struct {
	udpx.Driver // It may be nil.

	Service wire.Service
	Rules   mux.Rules
	// MaxSessions, if not zero, bounds the sessions over which our streams to one peer are spread.
	MaxSessions int
	// Attach takes each new session, under its lock, perhaps before rxd.Open has returned.
	Attach func(Session) mux.Acceptor
	// Stopped is called under the lock once the endpoint has closed or its link has failed. It may be nil.
	Stopped func(cause error)

	// Host is set by rxd.Open.
	Host Host
}

// A Host is an endpoint as its layer sees it. The caller holds no lock.
type Host interface {
	// Dial returns a session that carries only what we dial to an address under one
	// name, which is what the peer's certificate must have. An empty name stands for
	// the address. The session may not have opened yet, and its engine is locked.
	Dial(ctx context.Context, to netip.AddrPort, name string) (Session, error)
	// Reach is Dial for a handle. It returns the session that other operations for
	// that handle take, if that can serve.
	Reach(av.Addr) (Session, error)
	// Sessions yields the sessions that have not ended, each with its engine locked.
	Sessions(yield func(Session) bool)
	// Engine returns the endpoint's first engine.
	Engine() Engine
	// Vacate lets another endpoint bind the address, while the sessions go on.
	Vacate() error
	// Occupy undoes Vacate, if that has succeeded. It fails if another endpoint has the address.
	Occupy() error
}

// An Engine is a lock, and the poll that runs under it.
type Engine interface {
	Lock()
	// Unlock sends what the caller has queued, unless other goroutines are likely to add
	// to it before the next poll.
	Unlock()
	// UnlockNow sends it in any case.
	UnlockNow()
	// UnlockLater leaves it to the next poll.
	UnlockLater()

	// Wait polls or sleeps until w is finished. It is called without the lock. If ctx ends
	// first, the caller must see to it under the lock that w is finished, and only once.
	Wait(ctx context.Context, w *progress.Waiter) error

	// The methods below need the lock.

	// Now reads the engine's clock.
	Now() clock.Instant
	// CallTime is Now for a caller that has taken the lock itself and is about to unlock, which shares the reading.
	CallTime() clock.Instant
	// Counts returns the engine's own counts.
	Counts() *observe.Counts
	// Defer runs t just before the lock is released. That is the time to wake a goroutine,
	// since the rest of the poll may have more for it.
	Defer(t Task)
	// Offload runs job on another goroutine, and afterwards done under the lock.
	Offload(job, done func())
}

// A Task is work for Engine.Defer.
type Task interface{ Run() }

// A Session is one session of an endpoint. Its methods need the lock of its engine,
// but for Engine and Reverify.
type Session interface {
	Engine() Engine
	Streams() *mux.Set
	// Acceptor returns what Layer.Attach returned.
	Acceptor() mux.Acceptor

	// Peer returns the handle under which the application knows the session.
	Peer() av.Addr
	// Siblings returns over how many sessions the streams with that peer are spread, this one included.
	Siblings() int
	// Addrs returns our address as the peer uses it, and the peer's. The first is
	// known once the session has opened.
	Addrs() (local, remote netip.AddrPort)
	// TLS returns what the peer has proved. It is nil without Config.TLS, until the
	// session has opened, and for the endpoint's own address.
	TLS() *tls.ConnectionState
	// Reverify reports whether a new handshake would pass and show the same certificate
	// of ours. It runs the callbacks of Config.TLS, and may be called once TLS is not nil.
	Reverify() bool

	// Unanswered returns how long the peer has owed an ack, beyond what the path takes.
	Unanswered() time.Duration
	// IsQuiet reports whether the peer has been silent, and unasked, for so long that it may have restarted.
	IsQuiet() bool
	// Stale reports whether the session has ended in a way that says nothing against
	// a new one: the peer has restarted, or one side has left in good order.
	Stale() bool
	// Retire keeps Dial and Reach from returning the session again. Its streams go on.
	// The code is the peer's reason: after CloseDraining, the next session with that
	// address leaves from another port, so that a kernel or a balancer chooses anew.
	Retire(wire.CloseCode)
	// Abort ends the session at once. It must not be called from inside the poll.
	Abort()
}
