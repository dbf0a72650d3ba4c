package stream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

var echoServer = testnet.Register("echo", func(args []string) error {
	ln, err := Listen(args[0])
	fmt.Println("listening")
	for err == nil {
		var c net.Conn
		c, err = ln.Accept()
		if err == nil {
			go echo(c)
		}
	}
	return err
})

const uploadSize = 200 << 10

var uploader = testnet.Register("upload", func(args []string) error {
	c, err := Dial(context.Background(), args[0])
	if err != nil {
		return err
	}
	_, err = c.Write(randomBytes(1, uploadSize))
	return errors.Join(err, c.Close())
})

// selfDialer uses the forms of address that name this host.
var selfDialer = testnet.Register("self", func([]string) error {
	ln, err := Listen(":9000")
	if err != nil {
		return err
	}
	ports := make(map[int]bool)
	for _, addr := range []string{":9000", ln.Addr().String(), "0.0.0.0:9000", "localhost:9000", "[::1]:9000"} {
		c, err := Dial(context.Background(), addr)
		if err != nil {
			return err
		}
		ports[int(c.(*Conn).transport.endpoint.LocalAddr().Port())] = true
	}
	fmt.Println(len(ports), "port")
	return errors.Join(Shutdown(context.Background()), goleak.Find())
})

func TestAProcessSharesOneEndpoint(t *testing.T) {
	process := testnet.NewHost(t).Start(selfDialer.Command())
	if got := process.ReadLine(); got != "1 port" {
		t.Errorf("its connections came from %s, want 1", got)
	}
	check(t, process.Wait())
}

func TestCloseDeliversBeforeExit(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{PerPacket: true})
	p.Loss(0.1)
	ln := must(openIn(t, p.B, rxd.Config{}).Listen())
	check(t, p.A.Start(uploader.Command(ln.Addr().String())).Wait())

	got, err := io.ReadAll(must(ln.Accept()))
	if err != nil || !bytes.Equal(got, randomBytes(1, uploadSize)) {
		t.Errorf("after the sender had exited, read %d bytes and %v; want its %d", len(got), err, uploadSize)
	}
}

func TestShutdownReportsLoss(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	quick, slow := newRigOn(t, p, rxd.Config{PeerTimeout: 2 * time.Second}), newRigOn(t, p, rxd.Config{PeerTimeout: never})
	quickConn, _ := quick.connect(t)
	slowConn, _ := slow.connect(t)
	p.Partition()
	check(t, errors.Join(writeError(quickConn), writeError(slowConn)))

	if err := quick.client.Shutdown(patient(t)); !errors.Is(err, rxd.ErrUnreachable) {
		t.Errorf("got %v, want the peer's failure", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if err := slow.client.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the context's error", err)
	}
}

func TestShutdownReportsALossOnAConnectionThatWasNeverClosed(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	r := newRigOn(t, p, rxd.Config{})
	client, _ := r.connect(t)
	p.Partition()
	check(t, writeError(client))
	check(t, r.client.Endpoint().Disconnect(client.Peer()))
	if err := r.client.Shutdown(patient(t)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %v, want the loss of a byte", err)
	}
}

func TestCloseResetsPeers(t *testing.T) {
	testnet.CheckDescriptors(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	r := newRig(t, rxd.Config{})
	client, server := r.connect(t)
	must(server.Write([]byte{1}))
	eventually(t, "the byte has arrived", func() bool { return unread(client) == 1 })
	check(t, r.server.Close())

	wantOpError(t, readError(server), "read", false, net.ErrClosed)
	wantOpError(t, second(r.ln.Accept()), "accept", false, net.ErrClosed)
	wantOpError(t, tryDial(t.Context(), r.server, "127.0.0.1:9"), "dial", false, net.ErrClosed)
	check(t, readError(client))
	wantOpError(t, readError(client), "read", false, syscall.ECONNRESET)
	wantOpError(t, writeError(client), "write", false, syscall.ECONNRESET)
	check(t, r.client.Close())
}

func TestKilledPeer(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	addr := netip.AddrPortFrom(p.B.IPv4, 9000).String()
	start := func() *testnet.Process {
		server := p.B.Start(echoServer.Command(addr))
		server.ReadLine()
		return server
	}
	dial := func(from *Transport) net.Conn {
		c := must(from.Dial(patient(t), addr))
		check(t, c.SetDeadline(time.Now().Add(patience)))
		transfer(t, c, c, []byte("echo"))
		return c
	}
	server := start()
	quick, slow := openIn(t, p.A, rxd.Config{PeerTimeout: 2 * time.Second}), openIn(t, p.A, rxd.Config{PeerTimeout: never})
	idle, old := dial(quick), dial(slow)
	healthy, healthyServer := rigOf(quick, openIn(t, p.B, rxd.Config{})).connect(t)
	server.Kill()

	t.Log("a dial is refused although the session is still open")
	wantOpError(t, tryDial(patient(t), slow, addr), "dial", false, syscall.ECONNREFUSED)
	t.Log("a connection that only waits learns of the death, and no other is harmed")
	wantOpError(t, readError(idle), "read", false, syscall.ECONNRESET, rxd.ErrUnreachable)
	transfer(t, healthy, healthyServer, randomBytes(1, 1<<20))

	t.Log("after a restart the first dial works, and the old connection fails")
	start()
	dial(slow)
	dial(quick)
	wantOpError(t, readError(old), "read", false, syscall.ECONNRESET)
}

var leaver = testnet.Register("leave", func(args []string) error {
	_, err := Dial(context.Background(), args[0])
	return err
})

func TestClientThatExitsIsNoLostPeer(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	server := openIn(t, p.B, rxd.Config{PeerTimeout: 2 * time.Second})
	ln := must(server.Listen())
	lostAfter := func(c net.Conn) uint64 {
		if readError(c) == nil {
			t.Fatal("read a byte that nobody wrote")
		}
		return server.Endpoint().Stats().PeersLost
	}
	check(t, p.A.Start(leaver.Command(ln.Addr().String())).Wait())
	if lost := lostAfter(must(ln.Accept())); lost != 0 {
		t.Errorf("%d peers are lost after a client's exit, want 0", lost)
	}
	_, c := (&rig{client: openIn(t, p.A, rxd.Config{}), ln: ln}).connect(t)
	p.Partition()
	if lost := lostAfter(c); lost != 1 {
		t.Errorf("%d peers are lost after a client fell silent, want 1", lost)
	}
}

func TestListenAgain(t *testing.T) {
	client := open(t, rxd.Config{})
	ln := must(Listen("127.0.0.1:0"))
	addr := ln.Addr().String()
	wantOpError(t, second(Listen(addr)), "listen", false, syscall.EADDRINUSE)
	for range 3 {
		check(t, ln.Close())
		ln = must(Listen(addr))
	}

	t.Log("a connection outlives its listener, and keeps nobody from listening")
	c, s := (&rig{client: client, ln: ln}).connect(t)
	check(t, ln.Close())
	ln = must(Listen(addr))
	newC, newS := (&rig{client: client, ln: ln}).connect(t)
	check(t, errors.Join(newC.Close(), newS.Close(), ln.Close()))
	transfer(t, c, s, []byte("still here"))

	t.Log("the port is given up once the last bytes have been delivered")
	data := randomBytes(1, firstWindow)
	must(s.Write(data))
	check(t, s.Close())
	eventually(t, "the port is free", func() bool {
		socket, err := net.ListenPacket("udp", addr)
		return err == nil && socket.Close() == nil
	})
	if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, data) {
		t.Errorf("read %d bytes and %v, want all %d", len(got), err, len(data))
	}
}
