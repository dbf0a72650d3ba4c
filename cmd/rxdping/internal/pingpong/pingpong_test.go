package pingpong

import (
	"cmp"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"
)

// complete fills in fi_pingpong's defaults.
func complete(o Options) Options {
	if o.Sizes == nil {
		o.Sizes = o.Mode.Sizes(false)
	}
	o.Iterations, o.Timeout = cmp.Or(o.Iterations, 10), cmp.Or(o.Timeout, 10*time.Second)
	return o
}

// serve starts a server on loopback, and returns its address and a way to wait for its end.
func serve(t *testing.T, o Options) (netip.AddrPort, func() error) {
	listening, done := make(chan netip.AddrPort, 1), make(chan error, 1)
	o.Bind, o.Port, o.Listening = netip.MustParseAddr("127.0.0.1"), 0, func(a netip.AddrPort) { listening <- a }
	go func() { done <- Run(t.Context(), complete(o), func(int, time.Duration) {}) }()
	select {
	case err := <-done:
		t.Fatal(err)
		return netip.AddrPort{}, nil
	case addr := <-listening:
		return addr, func() error { return <-done }
	}
}

// both runs a server and its client, and returns what the client reported.
func both(t *testing.T, server, client Options) (results []int, err error) {
	addr, wait := serve(t, server)
	client.Server, client.Port = addr.Addr(), int(addr.Port())
	err = Run(t.Context(), complete(client), func(size int, _ time.Duration) { results = append(results, size) })
	return results, errors.Join(err, wait())
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func TestEveryMode(t *testing.T) {
	for mode, sizes := range map[Mode]int{Message: 6, Tagged: 6, Datagram: 3} {
		o := Options{Mode: mode, Iterations: 3, Check: true}
		if results, err := both(t, o, o); err != nil || len(results) != sizes {
			t.Errorf("mode %d: %d results of %d, and error %v", mode, len(results), sizes, err)
		}
	}
}

func TestEndsThatDisagree(t *testing.T) {
	const timeout = 300 * time.Millisecond
	_, err := both(t, Options{Mode: Tagged, Timeout: timeout}, Options{Timeout: timeout})
	wantError(t, err, "both ends need the same mode")
	_, err = both(t, Options{Check: true}, Options{Timeout: time.Second})
	wantError(t, err, "-c")
}

// FuzzControl feeds a server's side of the control connection.
func FuzzControl(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x10\x02\x00\x00\x00\x02\x00\x1b\x59\xc0\x00\x02\x01\x00\x00\x00\x00\x00\x00\x00\x00q\x0010\x00\x00\x00\x00\x00\x00\x00\x00"))
	f.Add([]byte("GET / HTTP/1.1\r\n\x1b[2J"))
	f.Fuzz(func(t *testing.T, input []byte) {
		c := &control{conn: scripted{Reader: strings.NewReader(string(input))}, server: true}
		name, err := c.receiveName()
		if err == nil && (!name.IsValid() || name.Port() == 0) {
			t.Errorf("took the name %v", name)
		}
		err = errors.Join(err, c.sync(), c.compareCounts(10))
		if err != nil && strings.ContainsAny(err.Error(), "\x00\x1b\r") {
			t.Errorf("the error has raw bytes: %q", err)
		}
	})
}

// A scripted connection reads from memory and discards what is written.
type scripted struct {
	net.Conn
	Reader io.Reader
}

func (s scripted) Read(b []byte) (int, error)  { return s.Reader.Read(b) }
func (s scripted) Write(b []byte) (int, error) { return len(b), nil }
func (s scripted) LocalAddr() net.Addr         { return &net.TCPAddr{} }
