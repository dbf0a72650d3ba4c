package stream

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

// never is a PeerTimeout with which only an answer can end a wait.
const never = time.Hour

func tryDial(ctx context.Context, from *Transport, addr string) error {
	_, err := from.Dial(ctx, addr)
	return err
}

func TestClosedPortIsRefused(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	client := openIn(t, p.A, rxd.Config{PeerTimeout: never})
	addr := netip.AddrPortFrom(p.B.IPv4, 9000).String()
	wantOpError(t, tryDial(patient(t), client, addr), "dial", false, syscall.ECONNREFUSED)

	t.Log("a listener that starts afterwards is reached")
	var server *Transport
	p.B.Do(func() { server = open(t, rxd.Config{Addr: addr}) })
	c, s := rigOf(client, server).connect(t)
	transfer(t, c, s, []byte("late"))

	t.Log("a refused dial leaves nothing for Shutdown to wait for")
	wantOpError(t, tryDial(patient(t), client, p.B.IPv4.String()+":9001"), "dial", false, syscall.ECONNREFUSED)
	check(t, client.Shutdown(patient(t)))
}

func TestNoListenerIsRefused(t *testing.T) {
	r := newRig(t, rxd.Config{PeerTimeout: never})
	accepted, server := r.connect(t)
	queued := must(r.client.Dial(patient(t), r.addr()))
	wantOpError(t, second(r.server.Listen()), "listen", false, syscall.EADDRINUSE)
	check(t, r.ln.Close())

	wantOpError(t, second(r.ln.Accept()), "accept", false, net.ErrClosed)
	wantOpError(t, r.ln.Close(), "close", false, net.ErrClosed)
	wantOpError(t, tryDial(patient(t), r.client, r.addr()), "dial", false, syscall.ECONNREFUSED, mux.Reset(wire.CloseDraining))
	wantOpError(t, readError(queued), "read", false, syscall.ECONNRESET)
	transfer(t, accepted, server, []byte("it outlives its listener"))
	rigOf(r.client, r.server).connect(t)
}

func second[T any](_ T, err error) error { return err }

func TestRefusedSession(t *testing.T) {
	server := open(t, rxd.Config{Accept: func(netip.AddrPort) bool { return false }})
	r := rigOf(open(t, rxd.Config{PeerTimeout: never}), server)
	wantOpError(t, tryDial(patient(t), r.client, r.addr()), "dial", false, syscall.ECONNREFUSED, rxd.ErrUnreachable)
}

func TestDialTimesOut(t *testing.T) {
	silent := must(net.ListenPacket("udp", "127.0.0.1:0"))
	defer silent.Close()
	addr := silent.LocalAddr().String()
	client := open(t, rxd.Config{PeerTimeout: never})

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	wantOpError(t, tryDial(ctx, client, addr), "dial", true, context.DeadlineExceeded)

	ctx, cancel = context.WithCancel(t.Context())
	time.AfterFunc(20*time.Millisecond, cancel)
	wantOpError(t, tryDial(ctx, client, addr), "dial", false, context.Canceled)

	time.AfterFunc(20*time.Millisecond, func() { _ = client.Close() })
	wantOpError(t, tryDial(patient(t), client, addr), "dial", false, net.ErrClosed)

	client = open(t, rxd.Config{PeerTimeout: 100 * time.Millisecond})
	for range 2 {
		wantOpError(t, tryDial(patient(t), client, addr), "dial", true, syscall.ETIMEDOUT)
	}
}

// A lateContext has a deadline whose timer has yet to fire, as on a busy host.
type lateContext struct {
	context.Context
	deadline time.Time
}

func (c lateContext) Deadline() (time.Time, bool) { return c.deadline, true }

func TestSilenceIsNoRefusalWhenATimerIsLate(t *testing.T) {
	silent := must(net.ListenPacket("udp", "127.0.0.1:0"))
	defer silent.Close()
	client := open(t, rxd.Config{PeerTimeout: 100 * time.Millisecond})
	ctx := lateContext{t.Context(), time.Now().Add(50 * time.Millisecond)}
	wantOpError(t, tryDial(ctx, client, silent.LocalAddr().String()), "dial", true, syscall.ETIMEDOUT)
}

func TestAcceptQueueIsBounded(t *testing.T) {
	r := newRig(t, rxd.Config{PeerTimeout: never})
	ctx := patient(t)
	for range backlog {
		must(r.client.Dial(ctx, r.addr()))
	}
	short, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	wantOpError(t, tryDial(short, r.client, r.addr()), "dial", true)

	waiting := make(chan error)
	go func() { waiting <- tryDial(ctx, r.client, r.addr()) }()
	time.Sleep(10 * time.Millisecond)
	must(r.ln.Accept())
	check(t, <-waiting)
}

func TestBadArguments(t *testing.T) {
	client := open(t, rxd.Config{})
	for _, c := range []struct {
		err  error
		want string
	}{
		{tryDial(t.Context(), client, "127.0.0.1"), "missing port"},
		{tryDial(t.Context(), client, "127.0.0.1:0"), "port 0"},
		{tryDial(t.Context(), client, "127.0.0.1:70000"), "invalid port"},
		{tryDial(t.Context(), client, "[::1]:9"), "address family"},
		{second(Listen("127.0.0.1")), "missing port"},
		{second(Open(rxd.Config{Wire: rxd.Libfabric})), "native wire"},
		{second(Open(rxd.Config{Secret: []byte("short")})), "Secret has 5 bytes"},
	} {
		if c.err == nil || !strings.Contains(c.err.Error(), c.want) || errors.Is(c.err, syscall.ECONNREFUSED) {
			t.Errorf("got %v, want %q", c.err, c.want)
		}
	}
}
