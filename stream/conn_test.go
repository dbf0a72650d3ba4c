package stream

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func conforms(t *testing.T, r *rig) {
	nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
		c1, err = r.client.Dial(t.Context(), r.addr())
		if err == nil {
			c2, err = r.ln.Accept()
		}
		return c1, c2, func() { _, _ = c1.Close(), c2.Close() }, err
	})
}

func TestConformance(t *testing.T) {
	t.Run("clean", func(t *testing.T) { conforms(t, newRig(t, rxd.Config{})) })
	t.Run("loss", func(t *testing.T) {
		p := testnet.NewPair(t, testnet.Config{PerPacket: true})
		loss := p.Loss(0.1)
		conforms(t, newRigOn(t, p, rxd.Config{}))
		if loss.Hits() == 0 {
			t.Error("no packet was lost")
		}
	})
}

// TestManyConnections has each connection echo its own bytes in writes and reads
// of every size.
func TestManyConnections(t *testing.T) {
	for name, makeRig := range map[string]func(*testing.T) *rig{
		"default":   func(t *testing.T) *rig { return newRig(t, rxd.Config{}) },
		"encrypted": func(t *testing.T) *rig { return newRig(t, rxd.Config{Secret: randomBytes(0, rxd.SecretLen)}) },
		"striped":   func(t *testing.T) *rig { return newRig(t, rxd.Config{Paths: 4}) },
		"to itself": func(t *testing.T) *rig {
			tr := open(t, rxd.Config{})
			return rigOf(tr, tr)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := makeRig(t)
			var wg sync.WaitGroup
			for seed := range byte(16) {
				client, server := r.connect(t)
				data := randomBytes(seed, 700<<10)
				wg.Go(func() { copyInPieces(t, client, bytes.NewReader(data), seed) })
				wg.Go(func() { copyInPieces(t, server, server, seed+100) })
				wg.Go(func() {
					if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, data) {
						t.Errorf("connection %d: read %d bytes and %v, want its own %d", seed, len(got), err, len(data))
					}
				})
			}
			wg.Wait()
		})
	}
}

func copyInPieces(t *testing.T, to *Conn, from io.Reader, seed byte) {
	random, buf := rand.New(rand.NewPCG(uint64(seed), 0)), make([]byte, 1<<18)
	for {
		n, err := from.Read(buf[:1+random.IntN(1<<random.IntN(19))])
		if err == nil {
			_, err = to.Write(buf[:n])
		}
		if errors.Is(err, io.EOF) {
			err = to.CloseWrite()
			if err == nil {
				return
			}
		}
		if err != nil {
			t.Error(err)
			return
		}
	}
}

func TestCloseWrite(t *testing.T) {
	client, server := newRig(t, rxd.Config{}).connect(t)
	must(client.Write([]byte("request")))
	check(t, client.CloseWrite())
	wantOpError(t, writeError(client), "write", false, syscall.EPIPE)
	if got := must(io.ReadAll(server)); string(got) != "request" {
		t.Errorf("read %q, want the request", got)
	}
	transfer(t, server, client, randomBytes(1, 3*firstWindow))
}

func TestAfterClose(t *testing.T) {
	client, server := newRig(t, rxd.Config{}).connect(t)
	blocked := make(chan error)
	go func() { blocked <- readError(client) }()
	eventually(t, "the reader sleeps", func() bool { return client.reader.IsTaken() })
	check(t, client.Close())

	wantOpError(t, <-blocked, "read", false, net.ErrClosed)
	wantOpError(t, readError(client), "read", false, net.ErrClosed)
	wantOpError(t, writeError(client), "write", false, net.ErrClosed)
	wantOpError(t, client.SetDeadline(time.Now()), "set", false, net.ErrClosed)
	wantOpError(t, client.CloseWrite(), "close", false, net.ErrClosed)
	wantOpError(t, client.Close(), "close", false, net.ErrClosed)

	if err := readError(server); err != io.EOF { //nolint:errorlint // it must be bare
		t.Errorf("the peer read %v, want io.EOF", err)
	}
	check(t, writeError(server))
	wantOpError(t, writeError(server), "write", false, syscall.EPIPE)
	wantOpError(t, server.Close(), "close", false, syscall.EPIPE)
}

func TestCloseFailsABlockedPeer(t *testing.T) {
	client, server := newRig(t, rxd.Config{}).connect(t)
	blocked := make(chan error)
	go func() {
		_, err := client.Write(make([]byte, 2*firstWindow))
		blocked <- err
	}()
	eventually(t, "the window is full", func() bool { return unread(server) == firstWindow })
	check(t, server.Close())
	wantOpError(t, <-blocked, "write", false, syscall.ECONNRESET)
}

func TestTimedOutWriteCountsExactly(t *testing.T) {
	client, server := newRig(t, rxd.Config{}).connect(t)
	data := randomBytes(1, 3*firstWindow)
	written := 0
	for written < firstWindow {
		check(t, client.SetWriteDeadline(time.Now().Add(10*time.Millisecond)))
		n, err := client.Write(data[written:])
		wantOpError(t, err, "write", true, os.ErrDeadlineExceeded)
		written += n
	}
	check(t, client.Close())
	if got := must(io.ReadAll(server)); written != firstWindow || !bytes.Equal(got, data[:written]) {
		t.Errorf("wrote %d bytes and read %d, want the same %d", written, len(got), firstWindow)
	}
}

func TestDeadlineMovesWhileBlocked(t *testing.T) {
	client, _ := newRig(t, rxd.Config{}).connect(t)
	for _, first := range []time.Duration{time.Hour, 50 * time.Millisecond} {
		check(t, client.SetReadDeadline(time.Now().Add(first)))
		result := make(chan error, 1)
		go func() { result <- readError(client) }()
		eventually(t, "the reader sleeps", func() bool {
			return len(result) > 0 || client.reader.IsTaken()
		})
		second := time.Now().Add(100 * time.Millisecond)
		check(t, client.SetReadDeadline(second))
		movedInTime := client.reader.IsTaken()
		wantOpError(t, <-result, "read", true, os.ErrDeadlineExceeded)
		if early := time.Until(second); movedInTime && early > 0 {
			t.Errorf("the read ended %v before its deadline", early)
		}
	}
}

func TestAddresses(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	var client, server *Transport
	p.A.Do(func() { client = open(t, rxd.Config{Addr: ":7000"}) })
	p.B.Do(func() { server = open(t, rxd.Config{Addr: ":8000"}) })
	ln := must(server.Listen())
	for _, format := range []string{"%[1]v:%[3]d", "[%[2]v]:%[3]d"} {
		to := fmt.Sprintf(format, p.B.IPv4, p.B.IPv6, 8000)
		c := must(client.Dial(patient(t), to))
		from := fmt.Sprintf(format, p.A.IPv4, p.A.IPv6, c.LocalAddr().(*net.TCPAddr).Port)
		s := must(ln.Accept())
		got := fmt.Sprint(c.LocalAddr(), c.RemoteAddr(), s.RemoteAddr(), s.LocalAddr())
		if want := fmt.Sprint(from, " ", to, " ", from, " ", to); got != want {
			t.Errorf("the addresses are %s, want %s", got, want)
		}
	}
}

func TestRemoteMemoryBesideAConnection(t *testing.T) {
	r := newRig(t, rxd.Config{})
	client, server := r.connect(t)
	memory := []byte("remote memory")
	region := must(r.client.Endpoint().Register(memory, rxd.RemoteRead))
	got := make([]byte, len(memory))
	must(r.server.Endpoint().Do(patient(t), rxd.Op{Kind: rxd.OpRead, Peer: server.Peer(), Key: region.Key(), Buf: got}))
	if !bytes.Equal(got, memory) {
		t.Errorf("read %q, want %q", got, memory)
	}
	transfer(t, client, server, memory)
}
