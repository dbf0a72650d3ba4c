package rxd_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

var simRouter = netip.MustParseAddr("192.0.2.1")

// wantICMP checks that err is ErrUnreachable, and has what the network said.
func wantICMP(t *testing.T, err error, kind udpx.ICMPKind, from netip.Addr) {
	t.Helper()
	var said *udpx.ICMPError
	if !errors.Is(err, rxd.ErrUnreachable) || !errors.As(err, &said) || said.Kind != kind || said.From != from ||
		!strings.Contains(err.Error(), said.Error()) {
		t.Errorf("got %v, want ICMP error %d from %v", err, kind, from)
	}
}

// absentPeer returns a closed endpoint whose host says so.
func (n *simNet) absentPeer(cfg rxd.Config) *simNode {
	b := n.open(cfg)
	b.host.ICMP = true
	b.crash()
	return b
}

func TestSimOpeningAtClosedPort(t *testing.T) {
	for _, w := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		for failFast, want := range map[bool]time.Duration{true: 100 * time.Millisecond, false: simTimeout} {
			n := newSimNet(t)
			a, b := n.open(rxd.Config{Wire: w, FailFast: failFast}), n.absentPeer(rxd.Config{})
			a.send(b, []byte("x"))
			wantICMP(t, a.next().Err, udpx.PortClosed, b.host.Addr())
			if took := n.Elapsed(); took < want || took > want+time.Millisecond || a.host.SparePorts() > 0 {
				t.Errorf("%v, FailFast %v: failed after %v with %d spare ports, want %v and none", w, failFast, took, a.host.SparePorts(), want)
			}
		}
	}
}

func TestSimOpeningWaitsForLatePeer(t *testing.T) {
	for failFast, late := range map[bool]time.Duration{true: 20 * time.Millisecond, false: 5 * time.Second} {
		n := newSimNet(t)
		a, b := n.open(rxd.Config{FailFast: failFast}), n.absentPeer(rxd.Config{})
		a.send(b, []byte("x"))
		n.Run(late)
		n.openOn(b.host, rxd.Config{}).receives([]byte("x"))
		a.succeeds(1)
		a.holdsNothing()
	}
}

func TestSimKilledPeerIsNoticed(t *testing.T) {
	for name, wait := range map[string]func(a, b *simNode){
		"sending": func(a, b *simNode) {
			b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
			a.send(b, simBytes())
			a.net.Run(time.Millisecond)
		},
		"receiving": func(a, b *simNode) {
			a.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: a.handle(b)})
			a.net.Run(5*time.Second + 10*time.Millisecond) // It has just answered a ping.
		},
	} {
		for _, paths := range []int{1, 4} {
			t.Run(name, func(t *testing.T) {
				plainAndSealed(t, func(t *testing.T, n *simNet) {
					n.Faults.Limit.Rate = 1e9
					a, b := n.open(rxd.Config{Paths: paths}), n.open(rxd.Config{})
					b.host.ICMP = true
					a.delivers(b, 1)
					wait(a, b)
					b.crash()
					killedAt := n.Now()
					wantICMP(t, a.next().Err, udpx.PortClosed, b.host.Addr())
					if took := n.Now().Sub(killedAt); took > time.Second {
						t.Errorf("%d paths: noticed after %v", paths, took)
					}
				})
			})
		}
	}
}

func TestSimClosedSparePortIsNoDeath(t *testing.T) {
	for _, killed := range []bool{false, true} {
		n := newSimNet(t)
		client, server := n.open(rxd.Config{}), n.open(rxd.Config{PeerTimeout: 4 * simTimeout})
		client.host.ICMP = true
		server.handle(client)
		name := client.delivers(server, 1).From
		n.Hook = func(d *sim.Datagram) bool { return d.From != name }
		client.delivers(server, 1)
		n.Run(time.Second)
		if killed {
			n.Hook = nil
			client.crash()
			killedAt := n.Now()
			server.send(client, []byte("x"))
			wantICMP(t, server.next().Err, udpx.PortClosed, client.host.Addr())
			if took := n.Now().Sub(killedAt); took > time.Second {
				t.Errorf("a death at a spare port was noticed after %v", took)
			}
			continue
		}
		// The session lapses at the client, whose goodbye is lost.
		n.Hook = func(*sim.Datagram) bool { return false }
		n.Run(8 * simTimeout)
		n.Hook = nil
		server.delivers(client, 1)
	}
}

// A router's errors may pass, so they only explain the timeout.
func TestSimTimeoutNamesWhatRouterSaid(t *testing.T) {
	for _, kind := range []udpx.ICMPKind{udpx.PortClosed, udpx.Prohibited, udpx.HostUnreachable, udpx.TooBig} {
		n := newSimNet(t)
		a, b := n.pair()
		a.delivers(b, 1)
		n.Hook = func(d *sim.Datagram) bool {
			n.Complain(*d, udpx.ICMPError{Kind: kind, From: simRouter, MTU: 68})
			return false
		}
		a.send(b, []byte("x"))
		wantICMP(t, a.next().Err, kind, simRouter)
		if n.Elapsed() < simTimeout {
			t.Errorf("error %d ended the session after %v", kind, n.Elapsed())
		}
	}
}

func TestSimAnsweredErrorIsForgotten(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.delivers(b, 1)
	n.Hook = func(d *sim.Datagram) bool {
		n.Hook = nil
		n.Complain(*d, udpx.ICMPError{Kind: udpx.Prohibited, From: simRouter})
		return false
	}
	a.delivers(b, 1)
	b.crash()
	a.send(b, []byte("x"))
	if err := a.next().Err; err == nil || errors.As(err, new(*udpx.ICMPError)) {
		t.Errorf("got %v, want a timeout that blames no router", err)
	}
}

func TestSimForgedErrorsEndNothing(t *testing.T) {
	forge := func(n *simNet, d sim.Datagram) {
		n.Complain(d, udpx.ICMPError{Kind: udpx.PortClosed, From: d.To.Addr()})
	}
	t.Run("every packet quoted", func(t *testing.T) {
		n := newSimNet(t)
		a, b := n.open(rxd.Config{FailFast: true}), n.open(rxd.Config{})
		n.Faults.Delay = 20 * time.Millisecond
		n.Hook = func(d *sim.Datagram) bool { forge(n, *d); return true }
		for range 20 {
			a.delivers(b, 100<<10)
		}
	})
	// The peer cannot speak for itself, so only the quote can give the forger away.
	for name, forgeries := range map[string]func(old, fresh sim.Datagram) []sim.Datagram{
		"one, repeated": func(_, fresh sim.Datagram) []sim.Datagram { return []sim.Datagram{fresh, fresh} },
		"acked before":  func(old, fresh sim.Datagram) []sim.Datagram { return []sim.Datagram{old, fresh} },
		"wrong id": func(_, fresh sim.Datagram) []sim.Datagram {
			wrong := fresh
			wrong.Data = append([]byte(nil), fresh.Data...)
			wrong.Data[8]++
			return []sim.Datagram{wrong, fresh}
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			a, b := n.pair()
			a.delivers(b, 1)
			sent := n.record()
			a.delivers(b, 1)
			n.Run(time.Second)
			old, next := (*sent)[0], len(*sent)
			b.host.Pause()
			a.send(b, []byte("x"))
			for _, d := range forgeries(old, (*sent)[next]) {
				forge(n, d)
			}
			n.After(3*time.Second, b.host.Resume)
			a.succeeds(1)
		})
	}
}

func TestSimErrorReachesItsContext(t *testing.T) {
	n := newSimNet(t)
	h, b := n.NewHost(), n.absentPeer(rxd.Config{})
	eps, err := rxd.OpenContexts(rxd.Config{Addr: ":7000", Driver: h, FailFast: true}, 3)
	if err != nil {
		t.Fatal(err)
	}
	a := &simNode{Endpoint: eps[2], net: n, host: h, ready: eps[2].RxCQ().Ready()}
	a.send(b, []byte("x"))
	wantICMP(t, a.next().Err, udpx.PortClosed, b.host.Addr())
}

// rejectSparePorts puts a firewall before b that admits only a's own port, and rejects the others.
func (n *simNet) rejectSparePorts(a, b *simNode, paused *bool) {
	n.Hook = func(d *sim.Datagram) bool {
		if d.To == b.LocalAddr() && d.From != a.LocalAddr() {
			n.Complain(*d, udpx.ICMPError{Kind: udpx.PortClosed, From: d.To.Addr()})
			return false
		}
		return !*paused
	}
}

func TestSimRejectedSparePortsEndNothing(t *testing.T) {
	for _, paths := range []int{1, 4} {
		n := newSimNet(t)
		n.Faults.Delay = 100 * time.Millisecond // The opening tries spare ports too.
		a, b := n.open(rxd.Config{Paths: paths, FailFast: true}), n.open(rxd.Config{})
		paused := false
		n.rejectSparePorts(a, b, &paused)
		a.delivers(b, 1)
		paused = true
		n.After(3*time.Second, func() { paused = false })
		a.delivers(b, 1)
	}
}
