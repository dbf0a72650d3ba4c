package udpx_test

import (
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/udpx"
)

// A rigged is a socket link that counts its polls, and can be full or broken.
type rigged struct {
	udpx.Link
	calls        atomic.Int64
	full, broken atomic.Bool
}

var errBroken = errors.New("rigged to break")

func (r *rigged) Open(cfg udpx.LinkConfig) (_ udpx.Link, err error) {
	r.Link, err = udpx.Sockets{}.Open(cfg)
	return r, err
}

func (r *rigged) Recv(pkts []udpx.Packet) (int, error) {
	if r.calls.Add(1); r.broken.Load() {
		return 0, errBroken
	}
	return r.Link.Recv(pkts)
}

func (r *rigged) Flush(failed func(udpx.Failure)) bool {
	r.calls.Add(1)
	return r.full.Load() || r.Link.Flush(failed)
}

func TestIdleEndpointSleeps(t *testing.T) {
	link := new(rigged)
	e := open(t, udpx.Config{Driver: link})
	self := insert(t, e, e.LocalAddr())
	asleep := func() bool {
		before := link.calls.Load()
		time.Sleep(30 * time.Millisecond)
		return link.calls.Load() == before
	}
	post(t, e.PostRecv, udpx.Msg{})
	linktest.Until(t, "sleep with a receive posted", asleep)
	post(t, e.PostSend, udpx.Msg{Peer: self}, udpx.Msg{Peer: self}, udpx.Msg{Peer: self})
	wait(t, e.RxCQ(), 4)
	linktest.Until(t, "sleep with datagrams that nobody wants", asleep)
}

func TestFullLinkHoldsSendsBack(t *testing.T) {
	link := new(rigged)
	e := open(t, udpx.Config{Driver: link})
	msg := udpx.Msg{Peer: insert(t, e, e.LocalAddr()), Buf: make([]byte, 8000)}
	fill := func() (accepted int) {
		link.full.Store(true)
		for {
			n, err := e.PostSend(msg)
			if accepted += n; errors.Is(err, udpx.ErrAgain) {
				return accepted
			} else if err != nil {
				t.Fatal(err)
			}
		}
	}
	accepted := fill()
	if n := e.TxCQ().Read(make([]cq.Entry, 1)); n != 0 || accepted == 0 || accepted >= 1024 {
		t.Fatalf("a full link accepted %d sends and completed %d", accepted, n)
	}
	time.AfterFunc(5*time.Millisecond, func() { link.full.Store(false) })
	for _, entry := range wait(t, e.TxCQ(), accepted) {
		if entry.Err != nil {
			t.Fatal(entry.Err)
		}
	}
	accepted = fill()
	e.Close()
	for _, entry := range wait(t, e.TxCQ(), accepted) {
		wantError(t, entry.Err, "closed", net.ErrClosed)
	}
}

func TestBrokenLinkFailsOperations(t *testing.T) {
	link := new(rigged)
	link.broken.Store(true)
	e := open(t, udpx.Config{Driver: link})
	post(t, e.PostRecv, udpx.Msg{})
	wantError(t, wait(t, e.RxCQ(), 1)[0].Err, "the link broke", errBroken)
	wantError(t, e.Inject(1, nil), "the link broke", errBroken)
}

func TestSimulationDoesThePolling(t *testing.T) {
	before := goleak.IgnoreCurrent()
	n := sim.New(1)
	n.Faults.Delay = time.Minute
	a, b := open(t, udpx.Config{Addr: ":0", Driver: n.NewHost()}), open(t, udpx.Config{Addr: ":0", Driver: n.NewHost()})
	goleak.VerifyNone(t, before)
	post(t, b.PostRecv, udpx.Msg{})
	post(t, a.PostSend, udpx.Msg{Peer: insert(t, a, b.LocalAddr())})
	arrived := func() bool { return b.Stats().Received == 1 }
	if n.RunUntil(arrived, 59*time.Second) || !n.RunUntil(arrived, 2*time.Second) {
		t.Error("the datagram did not arrive after a simulated minute")
	}
}
