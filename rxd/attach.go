package rxd

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/progress"
	layer "github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// This file implements package internal/session, by which
// packages stream and rpc use an endpoint's sessions.

// attached is what an endpoint keeps for its layer.
type attached struct {
	streams mux.Engine
	dialled container.Map[dialKey, *attachment] // the private sessions that take new streams

	kept        map[udpx.Route]int // once the port is vacated, how many sessions have each flow
	releaseFlow func(udpx.Route)

	members int // live sessions that the program does not see
}

// layerEngine is the Endpoint as a layer's sessions see it.
type layerEngine struct{ *Endpoint }

func (l layerEngine) Lock()        { l.engine.Lock() }
func (l layerEngine) Unlock()      { l.unlockBatched() }
func (l layerEngine) UnlockNow()   { l.unlock() }
func (l layerEngine) UnlockLater() { l.unlockLater() }

func (l layerEngine) Wait(ctx context.Context, w *progress.Waiter) error {
	return w.Wait(ctx, &l.engine)
}

func (l layerEngine) Now() clock.Instant      { return l.engine.Now() }
func (l layerEngine) CallTime() clock.Instant { return l.callTime() }
func (l layerEngine) Counts() *observe.Counts { return &l.stats.Counts }

func (l layerEngine) Offload(job, done func()) {
	l.offload(job, func(clock.Instant) { done() })
}

// An attachment is a session as the layer sees it.
type attachment struct {
	*session
	streams mux.Set
	local   netip.Addr // once it has opened
	retired bool
	stale   bool
	flows   []udpx.Route // that it had when the port was vacated

	family *family      // nil unless it is a parent or a member
	claims atomic.Int32 // goroutines that have chosen it, and wait for its lock
	calls  int          // that it has carried as a parent

	// These are for a session that we have dialled.
	dialled bool
	key     dialKey
	settled chan struct{} // closed once it has opened or failed to; nil if no dial can wait for that
}

// attach gives a new session its streams, if the endpoint has a layer. It is a member of f, unless that is nil.
func (s *session) attach(f *family) {
	e := s.e
	if e.set == nil {
		return
	}
	a := &attachment{session: s, family: f, local: s.from.Addr()}
	s.attachment = a
	if s.native != nil { // Otherwise it is a session with the endpoint itself.
		a.local = s.native.LocalAddr()
	}
	a.streams.Init(&e.attached.streams, a.activate, e.set.layer.Attach(a))
	s.conn.(channel.StreamCarrier).Carry(&a.streams)
	if f != nil {
		e.attached.members++
	}
}

// onDialled takes a new session of ours. a may be nil.
func (a *attachment) onDialled(key dialKey) {
	if a == nil {
		return
	}
	a.dialled = true
	a.key = key
	if a.native != nil && a.e.set.network != nil {
		a.settled = make(chan struct{})
		if a.isMember() || a.hasMoved() {
			a.abortUnlessOpenSoon()
		}
	}
}

// onOpened checks that the peer has the same layer. a may be nil.
func (a *attachment) onOpened() {
	if a == nil {
		return
	}
	a.local = a.native.LocalAddr()
	switch ours := a.e.set.layer.Service; {
	case a.isMember():
		a.family.onOpened(a)
	case a.native.Peer().Service == ours:
		a.foundFamily()
	default:
		a.streams.Fail(&channel.PeerError{
			Err: ErrUnreachable, Peer: a.location(), Heard: true, Reason: fmt.Sprintf("its endpoint was not opened by package %v", ours),
		})
		a.retired = true
	}
	if a.settled != nil {
		close(a.settled)
	}
}

// onClosed ends the streams. The channel ended the session with cause, which the endpoint words as err. a may be nil.
func (a *attachment) onClosed(cause, err error) {
	if a == nil {
		return
	}
	e := a.e
	peerError, ok := errors.AsType[*channel.PeerError](cause)
	// What the network said of a peer that has been there may be older than its successor.
	left := ok && (peerError.Orderly || peerError.Heard && peerError.Cause != nil)
	a.stale = errors.Is(cause, channel.ErrSuperseded) || errors.Is(cause, ErrPeerRestarted) || left
	if !a.opened && a.settled != nil {
		if a.hasMoved() && !a.isMember() {
			e.set.moves.byAddr.Delete(a.key.AddrPort) // The next try leaves from our own port.
			a.stale = true
		}
		close(a.settled)
	}
	a.retired = true
	a.streams.Fail(err)

	if e.attached.dialled.Get(a.key) == a {
		e.attached.dialled.Delete(a.key)
	}
	if a.family != nil {
		a.family.onClosed(a)
	}
	if a.isMember() {
		e.attached.members--
	}
	e.set.byHandle.Delete(a.handle)
	a.releaseFlows()
}

func (a *attachment) activate() {
	a.e.dirty = true
	if a.native != nil { // The loop looks at every session anyway.
		a.native.Activate()
	}
}

func (a *attachment) Engine() layer.Engine      { return layerEngine{a.e} }
func (a *attachment) Streams() *mux.Set         { return &a.streams }
func (a *attachment) TLS() *tls.ConnectionState { return a.cert.state }
func (a *attachment) Stale() bool               { return a.stale }

func (a *attachment) Reverify() bool { return a.e.peers.policy.Reverify(a.cert.proof) }

func (a *attachment) Unanswered() time.Duration {
	if a.native == nil {
		return 0
	}
	return a.native.Unanswered(a.e.engine.Now())
}

func (a *attachment) IsQuiet() bool { return a.native != nil && a.native.IsQuiet(a.e.engine.Now()) }

func (a *attachment) Addrs() (local, remote netip.AddrPort) {
	return netip.AddrPortFrom(cmp.Or(a.local, a.e.local.Addr()), a.e.local.Port()), a.from
}

func (a *attachment) Siblings() int { return max(len(a.members()), 1) }

// isAccepted reports whether the peer dialled the session. a may be nil.
func (a *attachment) isAccepted() bool { return a != nil && !a.dialled }

func (a *attachment) isRetired() bool { return a.retired || a.family != nil && a.family.retired.Load() }

func (a *attachment) Retire(code wire.CloseCode) {
	if !a.isRetired() && code == wire.CloseDraining && a.e.set.network != nil {
		a.e.set.moves.advance(a.address.AddrPort)
	}
	a.retired = true
	if a.family != nil {
		a.family.retired.Store(true)
	}
}

// Engine implements session.Host.
func (set *engineSet) Engine() layer.Engine { return layerEngine{set.front} }

// Sessions implements session.Host.
func (set *engineSet) Sessions(yield func(layer.Session) bool) {
	more := true
	eachSession(func(s *session) { more = more && yield(s.attachment) }, *set.all.Load()...)
}
