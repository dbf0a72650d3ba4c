package stream

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// patience is how long a test waits for what should happen at once.
const patience = time.Minute

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for start := time.Now(); !cond(); time.Sleep(2 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

// open returns a transport that lasts for the test, on loopback unless cfg has an address.
func open(t testing.TB, cfg rxd.Config) *Transport {
	t.Helper()
	if cfg.Addr == "" {
		cfg.Addr = "127.0.0.1:0"
	}
	tr, err := Open(cfg)
	check(t, err)
	t.Cleanup(func() { _ = tr.Close() })
	return tr
}

func openIn(t testing.TB, h *testnet.Host, cfg rxd.Config) (tr *Transport) {
	t.Helper()
	cfg.Addr = netip.AddrPortFrom(h.IPv4, 0).String()
	h.Do(func() { tr = open(t, cfg) })
	return tr
}

// A rig is a client and a server that listens.
type rig struct {
	client, server *Transport
	ln             net.Listener
}

func rigOf(client, server *Transport) *rig { return &rig{client, server, must(server.Listen())} }

func newRig(t testing.TB, cfg rxd.Config) *rig { return rigOf(open(t, cfg), open(t, cfg)) }

func newRigOn(t testing.TB, p *testnet.Pair, cfg rxd.Config) *rig {
	return rigOf(openIn(t, p.A, cfg), openIn(t, p.B, cfg))
}

func (r *rig) addr() string { return r.ln.Addr().String() }

// connect returns both ends of a new connection, whose calls fail instead of hanging.
func (r *rig) connect(t testing.TB) (client, server *Conn) {
	t.Helper()
	c, err := r.client.Dial(patient(t), r.addr())
	check(t, err)
	s, err := r.ln.Accept()
	check(t, err)
	deadline := time.Now().Add(patience)
	check(t, errors.Join(c.SetDeadline(deadline), s.SetDeadline(deadline)))
	return c.(*Conn), s.(*Conn)
}

func randomBytes(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

// transfer writes data to one end and checks that it comes out of the other.
func transfer(t testing.TB, from, to net.Conn, data []byte) {
	t.Helper()
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(data)
		written <- err
	}()
	got := make([]byte, len(data))
	_, err := io.ReadFull(to, got)
	check(t, err)
	check(t, <-written)
	if !bytes.Equal(got, data) {
		t.Fatalf("the %d bytes that were read are not those written", len(data))
	}
}

func readError(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

func writeError(c net.Conn) error {
	_, err := c.Write([]byte{1})
	return err
}

// wantOpError checks that err has the shape of package net's, and matches each target.
func wantOpError(t testing.TB, err error, op string, timeout bool, targets ...error) {
	t.Helper()
	opErr, ok := err.(*net.OpError) //nolint:errorlint // programs assert the type, so it must be outermost
	if !ok || opErr.Op != op || opErr.Timeout() != timeout {
		t.Fatalf("got %#v (%v), want a *net.OpError of %s whose Timeout is %v", err, err, op, timeout)
	}
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Fatalf("got %q, want it to match %q", err, target)
		}
	}
}

// locked returns what f finds under the lock of c's engine.
func locked[T any](c *Conn, f func() T) T {
	c.engine.Lock()
	defer c.engine.Unlock()
	return f()
}

// unread returns how many bytes wait for c's reader.
func unread(c *Conn) int { return locked(c, func() int { return c.stream.Readable() }) }
