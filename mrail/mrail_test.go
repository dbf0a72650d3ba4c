package mrail_test

import (
	"errors"
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/mrail"
	"github.com/udpfab/udpfab/udpx"
)

func TestMain(m *testing.M) { testnet.Main(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

func railsOf(h *testnet.Host) (d mrail.Driver) {
	for _, nic := range h.NICs {
		d.Rails = append(d.Rails, mrail.Rail{Interface: nic.Name})
	}
	return d
}

func openIn(t *testing.T, h *testnet.Host, d udpx.Driver) (l udpx.Link) {
	t.Helper()
	h.Do(func() { l = linktest.Open(t, d, udpx.LinkConfig{}) })
	return l
}

func onRail(from, to udpx.Link, rail uint8) udpx.Route {
	return udpx.Route{Peer: to.Info().Rails[rail], Local: from.Info().Rails[rail].Addr(), Rail: rail}
}

func TestConformanceOneRail(t *testing.T) {
	d := mrail.Driver{Rails: []mrail.Rail{{Addr: loopback}}}
	linktest.Run(t, func(t *testing.T) linktest.Pair {
		a, b := linktest.Open(t, d, udpx.LinkConfig{}), linktest.Open(t, d, udpx.LinkConfig{})
		return linktest.Pair{A: a, B: b, NoECN: runtime.GOOS != "linux"}
	})
}

func TestConformanceSecondRail(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Rails: 2, StaticNeighbours: true})
	open := func(t *testing.T) linktest.Pair {
		a, b := openIn(t, p.A, railsOf(p.A)), openIn(t, p.B, railsOf(p.B))
		return linktest.Pair{A: a, B: b, ToA: onRail(b, a, 1), ToB: onRail(a, b, 1)}
	}
	linktest.Run(t, open)
}

func TestOpeningFindsItsRail(t *testing.T) {
	for _, routed := range []bool{false, true} {
		p := testnet.NewPair(t, testnet.Config{Rails: 3, Middle: routed})
		a, b := openIn(t, p.A, railsOf(p.A)), openIn(t, p.B, railsOf(p.B))
		for i, addr := range b.Info().Rails {
			if want := netip.AddrPortFrom(p.B.NICs[i].IPv4, b.Info().LocalAddr.Port()); addr != want {
				t.Errorf("rail %d is %v, want %v", i, addr, want)
			}
			linktest.Send(t, a, udpx.Route{Peer: addr}, []byte("hello"))
			if got := linktest.Recv(t, b, 1)[0].Route; got != onRail(b, a, uint8(i)) {
				t.Errorf("routed %v: an opening to rail %d came along %+v", routed, i, got)
			}
		}
	}
}

func TestRailDownAndBack(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Rails: 2, StaticNeighbours: true})
	a, b := openIn(t, p.A, railsOf(p.A)), openIn(t, p.B, railsOf(p.B))
	p.A.NICs[1].SetUp(false)
	linktest.Queue(a, onRail(a, b, 1), []byte("lost"), 4, udpx.Train{Token: 5})
	linktest.Queue(a, onRail(a, b, 0), []byte("kept"), 4, udpx.Train{})
	if f := linktest.Flush(t, a); len(f) != 1 || f[0].Token != 5 || f[0].Route != onRail(a, b, 1) {
		t.Errorf("failures: %+v", f)
	}
	if got := linktest.Recv(t, b, 1)[0]; string(got.Data) != "kept" {
		t.Errorf("got %q", got.Data)
	}
	p.A.NICs[1].SetUp(true)
	linktest.Send(t, a, onRail(a, b, 1), []byte("back"))
	if got := linktest.Recv(t, b, 1)[0]; got.Route.Rail != 1 {
		t.Errorf("got %q on rail %d", got.Data, got.Route.Rail)
	}
}

// A faulty is a socket link that can be made to stay full, or to break.
type faulty struct {
	udpx.Link
	full bool
	err  error
}

func (f *faulty) Open(cfg udpx.LinkConfig) (_ udpx.Link, err error) {
	f.Link, err = udpx.Sockets{}.Open(cfg)
	return f, err
}

func (f *faulty) Flush(failed func(udpx.Failure)) bool { return f.full || f.Link.Flush(failed) }

func (f *faulty) Recv(pkts []udpx.Packet) (int, error) {
	if f.err != nil {
		return 0, f.err
	}
	return f.Link.Recv(pkts)
}

func openFaulty(t *testing.T) (a, b udpx.Link, rails [2]*faulty) {
	h, second := testnet.NewHost(t), loopback.Next()
	rails = [2]*faulty{{}, {}}
	a = openIn(t, h, mrail.Driver{Rails: []mrail.Rail{{Addr: loopback, Driver: rails[0]}, {Addr: second, Driver: rails[1]}}})
	b = openIn(t, h, mrail.Driver{Rails: []mrail.Rail{{Addr: loopback}, {Addr: second}}})
	return a, b, rails
}

func TestFullRailHoldsUpNoOther(t *testing.T) {
	a, b, rails := openFaulty(t)
	rails[0].full = true
	for range 300 {
		if !linktest.Queue(a, onRail(a, b, 0), []byte("x"), 1, udpx.Train{}) {
			t.Fatal("Reserve returned nil while another rail had room")
		}
	}
	linktest.Queue(a, onRail(a, b, 1), []byte("other"), 5, udpx.Train{})
	failures := linktest.Flush(t, a)
	if len(failures) == 0 || !errors.Is(failures[0].Err, syscall.ENOBUFS) || a.Stats().TxErrors != uint64(len(failures)) {
		t.Fatalf("failures: %v", failures)
	}
	if got := linktest.Recv(t, b, 1)[0]; string(got.Data) != "other" {
		t.Errorf("got %q", got.Data)
	}

	rails[1].full = true
	if a.Flush(nil); !a.Flush(nil) || a.Reserve(new(onRail(a, b, 0)), 1) != nil {
		t.Error("with every rail full there is no back-pressure")
	}
	rails[0].full, rails[1].full = false, false
	linktest.Poll(t, a) // sends what waited
	linktest.Recv(t, b, 300-len(failures))
}

func TestBrokenRailFailsNoOther(t *testing.T) {
	a, b, rails := openFaulty(t)
	broken := errors.New("the card fell out")
	rails[0].err = broken
	linktest.Send(t, b, onRail(b, a, 1), []byte("in"))
	linktest.Recv(t, a, 1)
	for rail := range uint8(3) {
		linktest.Queue(a, udpx.Route{Peer: b.Info().LocalAddr, Local: loopback, Rail: rail}, []byte("out"), 3, udpx.Train{})
	}
	if f := linktest.Flush(t, a); len(f) != 2 || !errors.Is(f[0].Err, broken) || !strings.Contains(f[1].Err.Error(), "no such rail") {
		t.Errorf("failures: %v", f)
	}
	linktest.Send(t, a, linktest.To(b), []byte("an opening avoids it"))
	linktest.Recv(t, b, 2)
	if got := a.Info().Fallback; !strings.Contains(got, "rail 0 is broken: the card fell out") {
		t.Errorf("Fallback = %q", got)
	}
	rails[1].err = broken
	if _, err := a.Recv(make([]udpx.Packet, 1)); !errors.Is(err, broken) {
		t.Errorf("Recv with every rail broken: %v", err)
	}
}

func TestOpenErrors(t *testing.T) {
	testnet.CheckDescriptors(t)
	one := mrail.Rail{Addr: loopback}
	for want, rails := range map[string][]mrail.Rail{
		"has 0 rails":                       nil,
		"has 9 rails":                       make([]mrail.Rail, 9),
		"rail 1: it has neither":            {one, {}},
		`rail 0: interface "nonesuch"`:      {{Interface: "nonesuch"}},
		"rails 0 and 1 have the same":       {one, one},
		"0.0.0.0 is not the address":        {{Addr: netip.IPv4Unspecified()}},
		"127.0.0.1 is not that of a rail":   {{Addr: netip.IPv6Loopback()}},
		"rail 1: Sockets.RecvBuffer is -1,": {one, {Addr: loopback.Next(), Driver: udpx.Sockets{RecvBuffer: -1}}},
	} {
		if _, err := (mrail.Driver{Rails: rails}).Open(linktest.On("127.0.0.1")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
