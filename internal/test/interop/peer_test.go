package interop

import (
	"context"
	"fmt"
	"hash/fnv"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// These agree with testdata/peer.c.
const (
	key  = 0x1234
	room = 4 << 20
	gap  = 64
)

const (
	goPort, cPort = 7001, 7002
	patience      = 30 * time.Second
)

var buildDir string

func TestMain(m *testing.M) {
	testnet.Init()
	// A library that Debian's libfabric links would catch a crash, and leave a file behind.
	os.Setenv("IPATH_NO_BACKTRACE", "1")
	code := m.Run()
	if buildDir != "" {
		os.RemoveAll(buildDir)
	}
	os.Exit(code)
}

var buildPeer = sync.OnceValues(func() (path string, err error) {
	if buildDir, err = os.MkdirTemp("", "interop"); err != nil {
		return "", err
	}
	path = filepath.Join(buildDir, "peer")
	if out, err := exec.Command("cc", "-O1", "-Wall", "-o", path, "testdata/peer.c", "-lfabric").CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return path, nil
})

var haveHeaders = sync.OnceValue(func() bool {
	cmd := exec.Command("cc", "-E", "-")
	cmd.Stdin = strings.NewReader("#include <rdma/fabric.h>\n")
	return cmd.Run() == nil
})

// A cPeer is a running testdata/peer.c.
type cPeer struct {
	t *testing.T
	*testnet.Process
}

func startPeer(t *testing.T, host *testnet.Host, at, to netip.AddrPort) *cPeer {
	t.Helper()
	testnet.NeedProgram(t, "cc")
	if !haveHeaders() {
		testnet.Skip(t, "libfabric's headers are not installed (libfabric-dev)")
	}
	path, err := buildPeer()
	if err != nil {
		t.Fatal("build the C peer:", err)
	}
	c := &cPeer{t, host.Start(exec.Command(path, at.Addr().String(), fmt.Sprint(at.Port())))}
	t.Log("libfabric", c.answer())
	c.do("peer", to.Addr(), to.Port())
	return c
}

func (c *cPeer) ask(words ...any) { fmt.Fprintln(c.Stdin, words...) }

func (c *cPeer) answer() string {
	c.t.Helper()
	line, err := c.ReadLineWithin(patience)
	if err != nil || strings.Contains(line, "error in") {
		c.t.Fatalf("the C peer answered %q (%v)", line, err)
	}
	return strings.TrimSpace(strings.TrimPrefix(line, "ok"))
}

func (c *cPeer) do(words ...any) string {
	c.t.Helper()
	c.ask(words...)
	return c.answer()
}

// A rig is a Go endpoint in host A and the C peer in host B, each with a region.
type rig struct {
	t      *testing.T
	ctx    context.Context
	net    *testnet.Pair
	ep     *rxd.Endpoint
	region *rxd.Region
	c      *cPeer
	peer   av.Addr

	goAddr, cAddr netip.AddrPort
}

type setup struct {
	ipv6        bool
	loss        float64
	disorder    float64 // the share of packets that are late, and the share that come twice
	peerTimeout time.Duration
}

func newRig(t *testing.T, s setup) *rig {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	p := testnet.NewPair(t, testnet.Config{PerPacket: s.loss > 0, Middle: s.disorder > 0, StaticNeighbours: true})
	r := &rig{t: t, ctx: ctx, net: p}
	a, b := p.A.IPv4, p.B.IPv4
	if s.ipv6 {
		a, b = p.A.IPv6, p.B.IPv6
	}
	r.goAddr, r.cAddr = netip.AddrPortFrom(a, goPort), netip.AddrPortFrom(b, cPort)
	r.c = startPeer(t, p.B, r.cAddr, r.goAddr)
	r.open(r.goAddr.String(), s.peerTimeout)
	if s.disorder > 0 {
		p.Shape(testnet.Shape{Reorder: s.disorder, Duplicate: s.disorder})
	}
	if s.loss > 0 {
		loss := p.Loss(s.loss)
		t.Cleanup(func() {
			if loss.Hits() == 0 {
				t.Error("no packet was lost")
			}
		})
	}
	return r
}

// open gives the rig a new Go endpoint.
func (r *rig) open(addr string, peerTimeout time.Duration) {
	r.t.Helper()
	if r.ep != nil {
		r.ep.Close()
	}
	if peerTimeout == 0 {
		peerTimeout = patience
	}
	var err error
	r.net.A.Do(func() { r.ep, err = rxd.Open(rxd.Config{Addr: addr, Wire: rxd.Libfabric, PeerTimeout: peerTimeout}) })
	r.must(err)
	ep := r.ep
	r.t.Cleanup(func() { ep.Close() })
	r.region, err = ep.RegisterKey(make([]byte, room), rxd.RemoteRead|rxd.RemoteWrite, key)
	r.must(err)
	r.peer, err = ep.AV().Insert(r.cAddr)
	r.must(err)
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// try runs op against the C peer.
func (r *rig) try(op rxd.Op) (cq.Entry, error) {
	if op.Kind != rxd.OpRecv {
		op.Peer = r.peer
	}
	return r.ep.Do(r.ctx, op)
}

func (r *rig) do(op rxd.Op) cq.Entry {
	r.t.Helper()
	entry, err := r.try(op)
	r.must(err)
	return entry
}

// post starts ops against the C peer and returns their entries by position.
func (r *rig) post(ops ...rxd.Op) []cq.Entry {
	r.t.Helper()
	for i := range ops {
		ops[i].Peer, ops[i].ID = r.peer, uint64(i)
	}
	_, err := r.ep.Post(ops...)
	r.must(err)
	entries := make([]cq.Entry, len(ops))
	for range ops {
		entry := r.entry()
		entries[entry.ID] = entry
	}
	return entries
}

func (r *rig) entry() cq.Entry {
	r.t.Helper()
	var entries [1]cq.Entry
	_, err := r.ep.RxCQ().Wait(r.ctx, entries[:])
	r.must(err)
	return entries[0]
}

func (r *rig) equal(what string, got string, want ...any) {
	r.t.Helper()
	if w := strings.TrimSpace(fmt.Sprintln(want...)); got != w {
		r.t.Fatalf("%s: got %s, want %s", what, got, w)
	}
}

// exchange passes one message each way.
func (r *rig) exchange() {
	r.t.Helper()
	r.do(rxd.Op{Kind: rxd.OpSend, Buf: pattern(100, 1)})
	r.equal("to C", r.c.do("recv", 100, 0), 100, hash(pattern(100, 1)), 0, 0)
	r.c.do("send", 100, 2, 0, 0)
	r.equal("to Go", hash(r.do(rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, 100)}).Buf), hash(pattern(100, 2)))
}

func pattern(n, seed int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte((i + seed) % 251)
	}
	return b
}

func hash(b []byte) string {
	h := fnv.New64a()
	h.Write(b)
	return fmt.Sprint(h.Sum64())
}
