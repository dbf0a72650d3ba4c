package rxd_test

import (
	"bytes"
	"crypto/tls"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

// simTimeout is the default PeerTimeout.
const simTimeout = 10 * time.Second

// simBytes returns random bytes, which must not be changed.
var simBytes = sync.OnceValue(func() []byte { return rxdtest.Pattern(0, 9<<20) })

// simSecret returns the i-th of some secrets.
func simSecret(i int) []byte { return bytes.Repeat([]byte{byte(i + 1)}, rxd.SecretLen) }

// A simNet is a simulated network that fails its test.
type simNet struct {
	*sim.Network
	t      testing.TB
	secret []byte      // for endpoints whose Config has none
	tls    *tls.Config // likewise
}

func newSimNet(t testing.TB) *simNet { return &simNet{Network: sim.New(1), t: t} }

// plainAndSealed runs f on a network of each kind.
func plainAndSealed(t *testing.T, f func(*testing.T, *simNet)) {
	t.Run("plain", func(t *testing.T) { f(t, newSimNet(t)) })
	t.Run("sealed", func(t *testing.T) {
		n := newSimNet(t)
		n.secret = simSecret(0)
		f(t, n)
	})
}

// inEveryMode is plainAndSealed, and runs f with certificates too.
func inEveryMode(t *testing.T, f func(*testing.T, *simNet)) {
	plainAndSealed(t, f)
	t.Run("tls", func(t *testing.T) {
		n := newSimNet(t)
		n.tls = testca.Group()
		f(t, n)
	})
}

// A simNode is an endpoint with one queue, on a host of its own.
type simNode struct {
	*rxd.Endpoint
	net   *simNet
	host  *sim.Host
	ready <-chan struct{}
}

func (n *simNet) open(cfg rxd.Config) *simNode { return n.openOn(n.NewHost(), cfg) }

func (n *simNet) pair() (a, b *simNode) { return n.open(rxd.Config{}), n.open(rxd.Config{}) }

func (n *simNet) openOn(h *sim.Host, cfg rxd.Config) *simNode {
	n.t.Helper()
	cfg.Driver = h
	if cfg.Addr == "" {
		cfg.Addr = ":7000"
	}
	if cfg.Secret == nil {
		cfg.Secret = n.secret
	}
	if cfg.TLS == nil {
		cfg.TLS = n.tls
	}
	e, err := rxd.Open(cfg)
	if err != nil {
		n.t.Fatal(err)
	}
	return &simNode{e, n, h, e.RxCQ().Ready()}
}

// crash ends the endpoint without a word to its peers.
func (e *simNode) crash() {
	hook := e.net.Hook
	e.net.Hook = func(*sim.Datagram) bool { return false }
	e.Close()
	e.net.Hook = hook
}

func (e *simNode) handle(peer *simNode) av.Addr {
	e.net.t.Helper()
	h, err := e.AV().Insert(peer.LocalAddr())
	if err != nil {
		e.net.t.Fatal(err)
	}
	return h
}

func (e *simNode) post(ops ...rxd.Op) {
	e.net.t.Helper()
	if _, err := e.Post(ops...); err != nil {
		e.net.t.Fatal(err)
	}
}

func (e *simNode) send(to *simNode, b []byte) {
	e.net.t.Helper()
	e.post(rxd.Op{Kind: rxd.OpSend, Peer: e.handle(to), Buf: b})
}

// poll returns the entries that are there. It does not drive an endpoint that
// has none, which would hide a timer that it had failed to set.
func (e *simNode) poll() (entries []cq.Entry) {
	for len(e.ready) > 0 {
		var room [16]cq.Entry
		entries = append(entries, room[:e.RxCQ().Read(room[:])]...)
	}
	return entries
}

// next runs the network until the endpoint has an entry.
func (e *simNode) next() cq.Entry {
	e.net.t.Helper()
	if !e.net.RunUntil(func() bool { return len(e.ready) > 0 }, 10*simTimeout) {
		e.net.t.Fatalf("%v has no entry after %v: %+v", e.LocalAddr(), e.net.Elapsed(), e.Stats())
	}
	var room [1]cq.Entry
	e.RxCQ().Read(room[:])
	return room[0]
}

// succeeds waits for n entries, all without an error, and returns the last.
func (e *simNode) succeeds(n int) (last cq.Entry) {
	e.net.t.Helper()
	for range n {
		last = e.next()
		if last.Err != nil {
			e.net.t.Fatalf("at %v: %v", e.net.Elapsed(), last.Err)
		}
	}
	return last
}

// receives checks that want is the next message.
func (e *simNode) receives(want []byte) cq.Entry {
	e.net.t.Helper()
	e.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
	got := e.succeeds(1)
	if !bytes.Equal(got.Buf, want) {
		e.net.t.Fatalf("received %d bytes that are not the %d sent", got.Len, len(want))
	}
	return got
}

// delivers sends a message of the given size, and checks that it arrives.
func (e *simNode) delivers(to *simNode, size int) cq.Entry {
	e.net.t.Helper()
	e.send(to, simBytes()[:size])
	got := to.receives(simBytes()[:size])
	e.succeeds(1)
	return got
}

// holdsNothing checks that a while brings the endpoint no entry and no message.
func (e *simNode) holdsNothing() {
	e.net.t.Helper()
	e.net.Run(time.Second)
	if entries, held := e.poll(), e.Stats().Unexpected; len(entries) > 0 || held > 0 {
		e.net.t.Fatalf("%v has %d entries too many, and holds %d bytes", e.LocalAddr(), len(entries), held)
	}
}

func (e *simNode) path(to *simNode) rxd.PathStats {
	e.net.t.Helper()
	s, ok := e.PeerStats(e.handle(to))
	if !ok {
		e.net.t.Fatalf("%v has no session with %v", e.LocalAddr(), to.LocalAddr())
	}
	return s.Paths[0]
}

// record keeps a copy of each datagram from now on.
func (n *simNet) record() *[]sim.Datagram {
	all := new([]sim.Datagram)
	n.Hook = func(d *sim.Datagram) bool {
		*all = append(*all, sim.Datagram{From: d.From, To: d.To, Data: bytes.Clone(d.Data)})
		return true
	}
	return all
}

// replay delivers datagrams again, one after another.
func (n *simNet) replay(all []sim.Datagram) {
	for _, d := range all {
		n.Inject(d)
		n.Run(3 * sim.DefaultDelay)
	}
}

// simHeader returns the header of a datagram that an endpoint sent.
func simHeader(d *sim.Datagram) (h wire.Header) {
	if err := h.Parse(d.Data); err != nil {
		panic(err)
	}
	return h
}
