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

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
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
	streams  mux.Set
	acceptor mux.Acceptor
	local    netip.Addr // once it has opened
	retired  bool
	stale    bool
	flows    []udpx.Route // that it had when the port was vacated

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
	a.acceptor = e.set.layer.Attach(a)
	a.streams.Init(&e.attached.streams, a, a.acceptor)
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

// Activate implements mux.Carrier.
func (a *attachment) Activate() {
	a.e.dirty = true
	if a.native != nil { // The loop looks at every session anyway.
		a.native.Activate()
	}
}

func (a *attachment) Engine() layer.Engine      { return layerEngine{a.e} }
func (a *attachment) Streams() *mux.Set         { return &a.streams }
func (a *attachment) Acceptor() mux.Acceptor    { return a.acceptor }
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

// The rest of this file chooses the session for a new stream.

// A dialKey is all that a dial asks for. Only dials that agree on it share a private session.
type dialKey struct {
	channel.Address
	name string
}

// Dial implements session.Host.
func (set *engineSet) Dial(ctx context.Context, to netip.AddrPort, name string) (layer.Session, error) {
	for {
		e := set.restartDialer(set.moves.dialerFor(to))
		switch {
		case e != set.front:
		case set.vacated.Load(): // Its port now takes only the flows that it had.
			e = set.restartDialer(1)
		default:
			e = set.shardForDial(dialKey{channel.Address{AddrPort: to}, name})
		}
		e.engine.Lock()
		key, err := e.keyFor(addrtab.Entry{Addr: to, Name: name}, 0)
		if err != nil {
			return e.lockedSession(nil, err)
		}
		a, err := e.privateSession(key)
		if err != nil || !a.isCrowded() {
			return e.lockedSession(a, err)
		}
		f, settled := a.family, a.settled
		e.unlock()
		if f == nil {
			// Whether the peer has more engines is known once the session has opened.
			select {
			case <-settled:
			case <-ctx.Done():
				return nil, ctx.Err()
			}
			if !a.opened && !a.stale { // Another try would meet the same cause.
				return nil, a.err
			}
		} else if chosen := f.sessionForConnection(ctx); chosen != nil {
			return chosen, nil
		}
	}
}

// isCrowded reports whether a further connection may be better off in another session than a.
func (a *attachment) isCrowded() bool {
	return a.load() >= streamsPerSession && (a.family != nil || a.settled != nil && !a.opened)
}

// Reach implements session.Host.
func (set *engineSet) Reach(to av.Addr) (layer.Session, error) {
	if member := set.memberForCall(to); member != nil {
		return member, nil
	}
	e := set.front.engineOf(to)
	e.engine.Lock()
	if s := e.peers.carrierNamed(to); s != nil && !s.attachment.isRetired() {
		s.attachment.onCall()
		return s.attachment, nil
	}
	if e == set.front && set.vacated.Load() && e.peers.sessionNamed(to) == nil {
		e.engine.Unlock() // Its port now takes only the flows that it had.
		e = set.restartDialer(1)
		e.engine.Lock()
	}
	return e.lockedSession(e.reach(to))
}

// lockedSession releases the lock unless there is a session to return.
func (e *Endpoint) lockedSession(a *attachment, err error) (layer.Session, error) {
	if err == nil {
		err = a.streams.Err()
	}
	if err != nil {
		e.unlock()
		return nil, err
	}
	return a, nil
}

func (e *Endpoint) reach(to av.Addr) (*attachment, error) {
	d, err := e.resolve(to)
	if err != nil {
		return nil, err
	}
	defer e.peers.releaseAddress(d.address)
	s, err := e.sessionFor(&d)
	switch {
	case err != nil:
		return nil, err
	case d.bound != nil || s.hasProved(d.name) && (!s.attachment.isRetired() || s.attachment.streams.Err() != nil):
		return s.attachment, nil
	}
	return e.privateSession(d.key())
}

func (d *destination) key() dialKey { return dialKey{d.address.Address, d.name} }

// privateSession returns the session for the dials with a key, and opens it if need be.
func (e *Endpoint) privateSession(key dialKey) (*attachment, error) {
	if a := e.attached.dialled.Get(key); a != nil && !a.isRetired() {
		return a, nil
	}
	s, err := e.dial(newPrivateAddress(key.Address), key.name, nil)
	if err != nil {
		return nil, err
	}
	e.attached.dialled.Set(key, s.attachment)
	return s.attachment, nil
}

// newPrivateAddress returns a record for one private session. No handle but that session's own leads to it.
func newPrivateAddress(addr channel.Address) *address {
	a := &address{Address: addr, peer: new(peer), retired: true, private: true}
	a.peer.addresses = []*address{a}
	return a
}

// wasDialledFor reports whether s is a private session that stands in for d's own.
func (s *session) wasDialledFor(d *destination) bool {
	return s.address.private && d.bound == nil && s.attachment != nil && s.attachment.key == d.key()
}

// Engine implements session.Host.
func (set *engineSet) Engine() layer.Engine { return layerEngine{set.front} }

// Sessions implements session.Host.
func (set *engineSet) Sessions(yield func(layer.Session) bool) {
	more := true
	eachSession(func(s *session) { more = more && yield(s.attachment) }, *set.all.Load()...)
}
