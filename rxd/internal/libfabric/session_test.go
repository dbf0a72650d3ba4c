package libfabric_test

import (
	"errors"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func TestAcceptRefuses(t *testing.T) {
	a, b := newWorld(t, 1, extended).pair(rxd.Config{Accept: func(netip.AddrPort) bool { return false }})
	wantError(t, a.await(a.post(rxd.Op{Kind: rxd.OpSend})).Err, rxd.ErrUnreachable, "Accept")
	if s := b.Stats(); s.Peers != 0 || s.Drops["refused"] == 0 {
		t.Errorf("the refusing side has %+v", s)
	}
}

// libfabric leaves without a word, so only its silence frees its place.
func TestIdlePeerMakesWay(t *testing.T) {
	w := newWorld(t, 1, extended)
	a, b := w.pair(rxd.Config{MaxPeers: 1, PeerTimeout: time.Second})
	b.puppet(1, plain)
	wantError(t, a.await(a.post(rxd.Op{Kind: rxd.OpSend})).Err, rxd.ErrUnreachable, "MaxPeers")
	w.Run(time.Second)
	exchange(a, b)
}

// libfabric never forgets a session, and goes on with it after any pause.
func TestLapsedPlainSessionResumes(t *testing.T) {
	w := newWorld(t, 1, extended)
	n := w.open(w.NewHost(), rxd.Config{Wire: rxd.Libfabric})
	p := n.puppet(1, plain)
	for seq := range uint64(3) {
		p.send(fiwire.Packet{Type: fiwire.TypeMsg, Flags: fiwire.Inline, Seq: seq, Payload: []byte{byte(seq)}})
		p.send(fiwire.Packet{Type: fiwire.TypeCTS, RTSAddr: uint64(p.id), CTSAddr: 1})
		p.send(fiwire.Packet{Type: fiwire.TypeAck, Window: fiwire.Window})
		rxdtest.Same(t, n.want(n.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}), nil).Buf, []byte{byte(seq)})
		w.Run(time.Hour)
		if p.expected != seq+1 || n.Stats().Peers != 0 {
			t.Fatalf("message %d got the ack %d, and %d sessions remain", seq, p.expected, n.Stats().Peers)
		}
	}
}

func TestRefusedSendsNameTheirCause(t *testing.T) {
	a, _ := newWorld(t, 1, extended).pair(rxd.Config{})
	a.host.SendError = func(udpx.Route, int) error { return errors.New("a firewall said no") }
	wantError(t, a.await(a.post(rxd.Op{Kind: rxd.OpSend})).Err, rxd.ErrUnreachable, "a firewall said no")
}

func TestRegionClosesDuringRead(t *testing.T) {
	for d, want := range map[dialect]error{extended: rxd.ErrAccess, plain: rxd.ErrUnreachable} {
		w := newWorld(t, 1, d)
		a, b := w.pair(rxd.Config{})
		exchange(a, b)
		id := a.post(rxd.Op{Kind: rxd.OpRead, Key: key, Buf: make([]byte, regionSize)})
		w.Run(20 * time.Microsecond)
		rxdtest.Must(t, b.region.Close())
		if err := a.await(id).Err; !errors.Is(err, want) && (d == extended || !errors.Is(err, rxd.ErrPeerRestarted)) {
			t.Errorf("%s: got error %v, want %v", d, err, want)
		}
	}
}

func TestShutdownFinishesItsWork(t *testing.T) {
	const count = 20
	p := rxdtest.Loopback(t, rxd.Config{Wire: rxd.Libfabric, MaxUnexpected: 1})
	data := rxdtest.Pattern(1, 200_000)
	for i := range count {
		p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: uint64(i), Buf: data})
	}
	var wg sync.WaitGroup
	var err error
	wg.Go(func() { err = p.A.Shutdown(p.A.Ctx) })
	for range count {
		rxdtest.Same(t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, data)
	}
	wg.Wait()
	rxdtest.Must(t, err)
	for i := range count {
		p.A.Want(uint64(i), nil)
	}
	rxdtest.Eventually(t, "the goodbye has arrived", func() bool { return p.B.Stats().Peers == 0 })
}
