package rxd_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// endsWith checks the ID and the error of the next entry.
func (e *simNode) endsWith(id uint64, want error) cq.Entry {
	e.net.t.Helper()
	entry := e.next()
	if entry.ID != id || !errors.Is(entry.Err, want) {
		e.net.t.Fatalf("operation %d ended with %v, want %d with %v", entry.ID, entry.Err, id, want)
	}
	return entry
}

func (e *simNode) expose(size int) *rxd.Region {
	e.net.t.Helper()
	region, err := e.Register(make([]byte, size), rxd.RemoteRead|rxd.RemoteWrite)
	rxdtest.Must(e.net.t, err)
	return region
}

// startLargeWrite has a write with ID 1 under way, and a send with ID 2 behind it.
func startLargeWrite(n *simNet) (a, b *simNode, region *rxd.Region) {
	n.Faults.Limit.Rate = 1e8
	a, b = n.pair()
	region = b.expose(1 << 20)
	a.post(
		rxd.Op{Kind: rxd.OpWrite, ID: 1, Peer: a.handle(b), Key: region.Key(), Buf: make([]byte, 1<<20)},
		rxd.Op{Kind: rxd.OpSend, ID: 2, Peer: a.handle(b)})
	n.Run(10 * time.Millisecond)
	return a, b, region
}

func TestSimMessageFailsBehindAWriteThatIsCutShort(t *testing.T) {
	for want, cut := range map[error]func(*simNode, *rxd.Region){
		rxd.ErrCanceled: func(a *simNode, _ *rxd.Region) { a.Cancel(1) },
		rxd.ErrAccess:   func(_ *simNode, r *rxd.Region) { _ = r.Close() },
	} {
		a, b, region := startLargeWrite(newSimNet(t))
		cut(a, region)
		a.endsWith(1, want)
		a.endsWith(2, rxd.ErrNotSent)
		b.holdsNothing()
		a.delivers(b, 10)
	}
}

func TestSimFailedWriteOutlastsItsSession(t *testing.T) {
	n := newSimNet(t)
	a, b, _ := startLargeWrite(n)
	b.crash()
	b = n.openOn(b.host, rxd.Config{})
	n.Run(simTimeout)
	a.post(
		rxd.Op{Kind: rxd.OpSend, ID: 3, Peer: a.handle(b)},
		rxd.Op{Kind: rxd.OpSend, ID: 4, Peer: a.handle(b), Flags: rxd.Unordered, Buf: []byte("unordered")})
	b.receives([]byte("unordered"))
	a.endsWith(1, rxd.ErrPeerRestarted)
	a.endsWith(2, rxd.ErrNotSent)
	a.endsWith(3, rxd.ErrNotSent)
	a.endsWith(4, nil)
	a.delivers(b, 10)
}

func TestSimCancelEndsAllOfItsIDBehindAWrite(t *testing.T) {
	a, b := newSimNet(t).pair()
	write := rxd.Op{Kind: rxd.OpWrite, ID: 1, Peer: a.handle(b), Key: b.expose(8).Key()}
	a.post(write, rxd.Op{Kind: rxd.OpSend, ID: 2, Peer: a.handle(b)}, write)
	if n := a.Cancel(1); n != 2 {
		t.Errorf("Cancel ended %d operations, want 2", n)
	}
	a.endsWith(1, rxd.ErrCanceled)
	a.endsWith(1, rxd.ErrCanceled)
	a.endsWith(2, rxd.ErrNotSent)
}

func TestSimMessageFailsBehindACancelledWriteThatWaitsForAName(t *testing.T) {
	n := newSimNet(t)
	client, server := n.openAs("client"), n.open(rxd.Config{TLS: authority.Config("web", "bank")})
	web, bank := client.insertNamed(server, "web"), client.insertNamed(server, "bank")
	client.post(
		rxd.Op{Kind: rxd.OpRead, ID: 3, Peer: web, Key: server.expose(0).Key()},
		rxd.Op{Kind: rxd.OpWrite, ID: 1, Peer: bank},
		rxd.Op{Kind: rxd.OpSend, ID: 2, Peer: bank})
	client.Cancel(1)
	client.endsWith(1, rxd.ErrCanceled)
	client.endsWith(2, rxd.ErrNotSent)
	client.endsWith(3, nil)
	server.holdsNothing()
}

func TestSimReceiveAfterShutdownWaitsForNoName(t *testing.T) {
	n := newSimNet(t)
	server, guest := n.openAs("server"), n.openAs("guest")
	guest.send(server, []byte("hi"))
	guest.succeeds(1)
	n.Go(simTimeout, func() { _, _ = server.Post() }, func(ctx context.Context) { _ = server.Shutdown(ctx) })
	n.Run(2 * simTimeout)
	if _, err := server.Post(rxd.Op{Kind: rxd.OpRecv, Peer: server.insertNamed(guest, "bank")}); !errors.Is(err, net.ErrClosed) {
		t.Errorf("a receive from a name that was never proved: %v", err)
	}
	server.receives([]byte("hi"))
}

func TestSimMessageBehindAWriteTakesNoRoundTripMore(t *testing.T) {
	n := newSimNet(t)
	n.Faults.Delay = 10 * time.Millisecond
	a, b := n.pair()
	a.delivers(b, 1)
	start := n.Elapsed()
	a.post(rxd.Op{Kind: rxd.OpWrite, Peer: a.handle(b), Key: b.expose(8).Key(), Buf: make([]byte, 8)})
	a.send(b, []byte("it is there"))
	b.receives([]byte("it is there"))
	if took := n.Elapsed() - start; took >= 2*n.Faults.Delay {
		t.Errorf("the message took %v", took)
	}
}

func TestShutdownKeepsAcceptedMessages(t *testing.T) {
	for _, wire := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		p := rxdtest.Loopback(t, rxd.Config{Wire: wire})
		for _, job := range []string{"one", "two", "three"} {
			p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: []byte(job)})
		}
		p.A.Run(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged})
		if err := p.B.Shutdown(p.B.Ctx); !errors.Is(err, rxd.ErrUnreceived) || !strings.Contains(err.Error(), "holds 4") {
			t.Fatalf("%v: Shutdown returned %v", wire, err)
		}
		rxdtest.Same(t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: p.B.Peer}).Buf, []byte("one"))
		p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, ID: 1, Buf: make([]byte, 100)})
		for _, want := range []string{"two", "three", ""} {
			rxdtest.Same(t, p.B.Want(1, nil).Buf, []byte(want))
		}
		p.B.Fail(rxd.Op{Kind: rxd.OpRecv}, net.ErrClosed)
		p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Peek})
		if _, err := p.B.PostAfter(new(cq.Counter), 1, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged}); !errors.Is(err, net.ErrClosed) {
			t.Errorf("PostAfter returned %v", err)
		}
		_ = p.B.Close()
		p.B.Fail(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged}, net.ErrClosed)
	}
}

func TestChosenKeyServesOnlyKnownPeers(t *testing.T) {
	configs := map[string]rxd.Config{"libfabric": {Wire: rxd.Libfabric}}
	for _, mode := range rxdtest.Modes {
		configs[mode.Name] = mode.Config
	}
	for name, cfg := range configs {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			owner, client, mem := n.open(cfg), n.open(cfg), []byte("weights!")
			_, err := owner.RegisterKey(mem, rxd.RemoteRead|rxd.RemoteWrite, 0)
			rxdtest.Must(t, err)
			try := func(served bool) {
				t.Helper()
				want, buf := rxd.ErrAccess, make([]byte, 8)
				if served {
					want = nil
				}
				for _, kind := range []rxd.Kind{rxd.OpRead, rxd.OpWrite} {
					client.post(rxd.Op{Kind: kind, Peer: client.handle(owner), Buf: buf})
					client.endsWith(0, want)
				}
				if string(mem) != "weights!" || bytes.Equal(buf, mem) != served {
					t.Fatalf("the client read %q, and left %q", buf, mem)
				}
			}
			authenticated := cfg.Secret != nil || cfg.TLS != nil
			try(authenticated)
			inserted := owner.handle(client)
			try(true)
			rxdtest.Must(t, owner.AV().Remove(inserted))
			try(authenticated)
		})
	}
}

func TestLinkLocalAddressWithoutAZoneIsRefused(t *testing.T) {
	n := newSimNet(t)
	e := n.openOn(n.NewHost(netip.MustParseAddr("fd00::1")), rxd.Config{})
	peer, err := e.AV().Insert(netip.MustParseAddrPort("[fe80::b]:7000"))
	rxdtest.Must(t, err)
	for _, kind := range []rxd.Kind{rxd.OpSend, rxd.OpRecv} {
		if _, err := e.Post(rxd.Op{Kind: kind, Peer: peer}); err == nil || !strings.Contains(err.Error(), "zone") {
			t.Errorf("%v: %v", kind, err)
		}
	}
}

func TestOpenRefusesASynctestBubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if _, err := rxd.Listen(anyLoopbackPort); err == nil || !strings.Contains(err.Error(), "synctest") {
			t.Errorf("Listen returned %v", err)
		}
	})
}
