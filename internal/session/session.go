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
	"sync"
	"sync/atomic"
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

// A Frontend is how package grpcfab attaches to a node of package rpc. It is given to rpc.Open as
// Config.Driver. The node leaves it to the frontend to repeat and to count the calls that have not run.
type Frontend struct {
	udpx.Driver // It may be nil.

	// HasChoice reports whether several servers are up. A call that begins then fails unless it leaves within about a second.
	HasChoice func() bool
	// UnknownCode is the code by which a handler says that there is no such method.
	UnknownCode uint32
	// Layer is set by rpc.Open.
	Layer *Layer
}

// ProbeMethod is what a frontend calls to find out whether a server is up.
const ProbeMethod = "(grpcfab probe)"

// Count changes the counts of an endpoint, for what belongs to no session.
func Count(h Host, change func(*observe.Counts)) {
	e := h.Engine()
	e.Lock()
	defer e.Unlock()
	change(e.Counts())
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
	// Offload runs job on another goroutine, and afterwards done under the lock.
	Offload(job, done func())
}

// A Session is one session of an endpoint. Its methods need the lock of its engine,
// but for Engine and Reverify.
type Session interface {
	Engine() Engine
	Streams() *mux.Set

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

// A Seat is where one goroutine at a time waits for a change under an engine's lock, and polls meanwhile.
type Seat struct {
	Turn   sync.Mutex  // Those who may want the seat at once hold it for the whole of their calls.
	taken  atomic.Bool // It changes under the lock.
	waiter progress.Waiter
}

// IsTaken reports whether a goroutine waits. It needs no lock.
func (s *Seat) IsTaken() bool { return s.taken.Load() }

// Wait releases the lock of e until Wake is called or ctx ends.
func (s *Seat) Wait(ctx context.Context, e Engine) {
	s.Take()
	s.Sleep(ctx, e)
	e.Lock()
	s.Wake()
}

// Take is the start of Wait. From then on, Wake ends the wait.
func (s *Seat) Take() {
	s.waiter.Reset()
	s.taken.Store(true)
}

// Sleep follows Take, and returns without the lock. If ctx ends, the seat stays taken.
func (s *Seat) Sleep(ctx context.Context, e Engine) {
	e.Unlock()
	_ = e.Wait(ctx, &s.waiter) // The caller looks at ctx.
}

// Wake ends the wait, if there is one. It needs the lock.
func (s *Seat) Wake() {
	if s.taken.Load() {
		s.taken.Store(false)
		s.waiter.Finish()
	}
}

// Await reports whether isDone comes true before ctx ends. It asks less and less often,
// so that no connection or call has to tell a Shutdown when it ends.
func Await(ctx context.Context, isDone func() bool) bool {
	const minPause, maxPause = 100 * time.Microsecond, 50 * time.Millisecond
	for pause := minPause; !isDone(); pause = min(pause+pause/4, maxPause) {
		if !Pause(ctx, pause, nil) {
			return false
		}
	}
	return true
}

// Pause waits for so long, or until nudged has a value. It reports false if ctx has ended.
func Pause(ctx context.Context, d time.Duration, nudged <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-nudged:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
