package rxd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/progress"
	layer "github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// This file and attach_host.go implement package internal/session, by which
// packages stream and rpc use an endpoint's sessions.

// attached is what an endpoint keeps for its layer.
type attached struct {
	layer   *layer.Layer // nil if it has none
	streams mux.Engine
	tasks   []layer.Task
	dialled container.Map[dialKey, *attachment] // the private sessions that take new streams
	// own has the addresses that the wire has found to be this endpoint's.
	own container.Map[channel.Address, bool]
}

// takeLayer unwraps cfg.Driver, and returns the layer that it came in, if any.
func takeLayer(cfg *Config) (*layer.Layer, wire.Service) {
	l, ok := cfg.Driver.(*layer.Layer)
	if !ok {
		return nil, wire.NoService
	}
	cfg.Driver = l.Driver
	return l, l.Service
}

func (e *Endpoint) attachLayer(l *layer.Layer) {
	if l != nil {
		e.attached.layer = l
		e.attached.streams = mux.Engine{Rules: l.Rules, Budget: &e.group.windows}
		l.Host = (*layerHost)(e)
	}
}

// publish tells the layer of all that has happened under the lock.
func (a *attached) publish() {
	a.streams.Notify()
	for i := 0; i < len(a.tasks); i++ {
		task := a.tasks[i]
		a.tasks[i] = nil
		task.Run()
		a.streams.Notify()
	}
	a.tasks = a.tasks[:0]
}

// layerEngine is the Endpoint as a layer's sessions see it.
type layerEngine Endpoint

func (l *layerEngine) Lock()        { l.engine.Lock() }
func (l *layerEngine) UnlockNow()   { (*Endpoint)(l).unlock() }
func (l *layerEngine) UnlockLater() { (*Endpoint)(l).unlockLater() }

func (l *layerEngine) Unlock() {
	if e := (*Endpoint)(l); e.dirty && e.engine.Crowded() {
		e.unlockLater()
	} else {
		e.unlock()
	}
}

func (l *layerEngine) Wait(ctx context.Context, w *progress.Waiter) error {
	return w.Wait(ctx, &l.engine)
}

func (l *layerEngine) Now() clock.Instant { return l.engine.Now() }

func (l *layerEngine) Defer(t layer.Task) { l.attached.tasks = append(l.attached.tasks, t) }

func (l *layerEngine) Offload(job, done func()) {
	(*Endpoint)(l).offload(job, func(clock.Instant) { done() })
}

// An attachment is a session as the layer sees it.
type attachment struct {
	*session
	carrier  channel.Multiplexer
	streams  mux.Set
	acceptor mux.Acceptor
	key      dialKey    // of a private session that we have dialled
	local    netip.Addr // once it has opened
	retired  bool
	stale    bool
}

// attach gives a new session its streams, if the endpoint has a layer.
func (s *session) attach() {
	e := s.e
	if e.attached.layer == nil {
		return
	}
	a := &attachment{session: s, carrier: s.conn.(channel.Multiplexer)}
	s.attachment = a
	a.local = a.carrier.LocalAddr()
	a.acceptor = e.attached.layer.Attach(a)
	a.streams.Init(&e.attached.streams, a, a.acceptor)
	a.carrier.Carry(&a.streams)
}

// onOpened checks that the peer has the same layer. a may be nil.
func (a *attachment) onOpened() {
	if a == nil {
		return
	}
	a.local = a.carrier.LocalAddr()
	if ours := a.e.attached.layer.Service; a.carrier.PeerService() != ours {
		a.streams.Fail(&channel.PeerError{
			Err: ErrUnreachable, Peer: a.location(), Heard: true, Reason: fmt.Sprintf("its endpoint was not opened by package %v", ours),
		})
		a.Retire(wire.CloseNoListener)
	}
}

// onClosed ends the streams. The channel ended the session with cause, which the endpoint words as err. a may be nil.
func (a *attachment) onClosed(cause, err error) {
	if a == nil {
		return
	}
	if errors.Is(cause, channel.ErrOwnAddress) {
		a.e.attached.own.Set(a.address.Address, true)
	}
	peerError, ok := errors.AsType[*channel.PeerError](cause)
	a.stale = errors.Is(cause, channel.ErrSuperseded) || errors.Is(cause, ErrPeerRestarted) || ok && peerError.Orderly
	a.Retire(wire.CloseClean)
	a.streams.Fail(err)
}

// Activate implements mux.Carrier.
func (a *attachment) Activate() {
	a.e.dirty = true
	a.carrier.Activate()
}

func (a *attachment) Engine() layer.Engine      { return (*layerEngine)(a.e) }
func (a *attachment) Streams() *mux.Set         { return &a.streams }
func (a *attachment) Acceptor() mux.Acceptor    { return a.acceptor }
func (a *attachment) Peer() av.Addr             { return a.currentHandle() }
func (a *attachment) TLS() *tls.ConnectionState { return a.cert.state }
func (a *attachment) Stale() bool               { return a.stale }

func (a *attachment) Reverify() bool { return a.e.peers.policy.Reverify(a.cert.proof) }

func (a *attachment) Unanswered() time.Duration { return a.carrier.Unanswered(a.e.engine.Now()) }

func (a *attachment) Addrs() (local, remote netip.AddrPort) {
	local = a.e.local
	if a.local.IsValid() {
		local = netip.AddrPortFrom(a.local, local.Port())
	}
	return local, a.from
}

func (a *attachment) Retire(wire.CloseCode) {
	a.retired = true
	if dialled := &a.e.attached.dialled; dialled.Get(a.key) == a {
		dialled.Delete(a.key)
	}
}

func (a *attachment) Abort() {
	if a.err == nil {
		a.disconnect()
	}
}
