package rxd_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

const (
	spineCount = 4
	spineRate  = 200e6
	// maxStall is what a dead route may cost.
	maxStall = 100 * time.Millisecond
)

// A spineNet is a client and a server with four spines between them.
type spineNet struct {
	*simNet
	fabric         *sim.Fabric
	client, server *simNode
}

// A spineSetting says what else is true of a spineNet.
type spineSetting struct{ nat, sealed, ipv6 bool }

var spineSettings = []spineSetting{{}, {nat: true}, {sealed: true, ipv6: true}, {nat: true, sealed: true}}

func newSpineNet(t *testing.T, seed uint64, s spineSetting, client, server rxd.Config) *spineNet {
	n := &spineNet{simNet: &simNet{Network: sim.New(seed), t: t}}
	if s.sealed {
		n.secret = simSecret(0)
	}
	n.fabric = n.NewFabric(sim.Topology{
		Leaves: 2, Spines: spineCount, Delay: 10 * time.Microsecond,
		Edge: sim.Limit{Rate: 10e9, Queue: 1 << 20}, Core: sim.Limit{Rate: spineRate},
	})
	var hosts [2]*sim.Host
	for leaf := range hosts {
		addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(leaf + 1)})
		if s.ipv6 {
			addr = netip.AddrFrom16([16]byte{0: 0xfd, 15: byte(leaf + 1)})
		}
		hosts[leaf] = n.NewHost(addr)
		n.fabric.Attach(hosts[leaf], leaf)
	}
	hosts[0].BehindNAT = s.nat
	n.client, n.server = n.openOn(hosts[0], client), n.openOn(hosts[1], server)
	return n
}

// eachSpineNet runs f in every setting, on networks that hash in several ways.
func eachSpineNet(t *testing.T, seeds uint64, cfg rxd.Config, f func(*testing.T, *spineNet)) {
	for _, s := range spineSettings {
		for seed := range seeds {
			t.Run(fmt.Sprintf("%+v/%d", s, seed), func(t *testing.T) { f(t, newSpineNet(t, seed, s, cfg, rxd.Config{})) })
		}
	}
}

// blackHole makes the spine of a node's next datagram drop all that goes that way.
func (n *spineNet) blackHole(from *simNode) {
	previous := n.Hook
	done := false
	n.Hook = func(d *sim.Datagram) bool {
		if !done && d.From.Addr() == from.host.Addr() {
			done = true
			leaf := 0
			if from == n.server {
				leaf = 1
			}
			n.fabric.Up(leaf, n.fabric.Spine(d.From, d.To)).Loss = 1
		}
		return previous == nil || previous(d)
	}
}

// transfer moves a message either way over the client's session, and returns how long that took.
func (n *spineNet) transfer(upload bool, size int) time.Duration {
	n.t.Helper()
	start, data := n.Now(), simBytes()[:size]
	if upload {
		n.client.delivers(n.server, size)
		return n.Now().Sub(start)
	}
	for client := range n.server.Peers() {
		n.server.post(rxd.Op{Kind: rxd.OpSend, Peer: client, Buf: data})
	}
	n.client.receives(data)
	n.server.succeeds(1)
	return n.Now().Sub(start)
}

var holeSides = map[string]func(*spineNet) *simNode{
	"out":  func(n *spineNet) *simNode { return n.client },
	"back": func(n *spineNet) *simNode { return n.server },
}

func TestSimLeavesDeadRoute(t *testing.T) {
	const size = 400 << 10
	for name, side := range holeSides {
		for _, upload := range []bool{true, false} {
			t.Run(fmt.Sprint(name, "/upload=", upload), func(t *testing.T) {
				eachSpineNet(t, 4, rxd.Config{}, func(t *testing.T, n *spineNet) {
					name := n.client.delivers(n.server, 1).From
					usual := n.transfer(upload, size)
					n.After(usual/2, func() { n.blackHole(side(n)) })
					if stall := n.transfer(upload, size) - usual; stall > maxStall {
						t.Errorf("the transfer stalled for %v", stall)
					}
					if s := n.client.Stats(); s.RouteChanges == 0 {
						t.Errorf("the client never moved: %+v", s)
					}
					if now := n.client.delivers(n.server, 1).From; now != name {
						t.Errorf("the server knew the client as %v, and now as %v", name, now)
					}
					n.Run(3 * time.Second)
					if client, server := n.client.host.SparePorts(), n.server.host.SparePorts(); client != 1 || server != 0 {
						t.Errorf("the client has %d spare ports and the server %d, want 1 and 0", client, server)
					}
				})
			})
		}
	}
}

// The client has no reason to speak, so the server must reach it by another route.
func TestSimPushLeavesDeadRoute(t *testing.T) {
	for seed := range uint64(16) {
		n := newSpineNet(t, seed, spineSetting{}, rxd.Config{}, rxd.Config{})
		n.transfer(true, 1)
		n.Run(5 * time.Second)
		n.blackHole(n.server)
		if took := n.transfer(false, 1); took > maxStall || took < 5*time.Millisecond {
			t.Errorf("seed %d: the message took %v", seed, took)
		}
	}
}

func TestSimOpensRoundDeadRoute(t *testing.T) {
	for name, side := range holeSides {
		t.Run(name, func(t *testing.T) {
			eachSpineNet(t, 8, rxd.Config{}, func(t *testing.T, n *spineNet) {
				n.blackHole(side(n))
				from := n.client.delivers(n.server, 1).From
				limit := maxStall
				if n.client.host.SparePorts() > 3 { // The early ports were unlucky, and the others wait for a long round trip.
					limit += 250 * time.Millisecond
				}
				if took := n.Elapsed(); took > limit || took < 5*time.Millisecond {
					t.Errorf("the first message took %v", took)
				}
				if !n.client.host.BehindNAT && from != n.client.LocalAddr() {
					t.Errorf("the server knows %v as %v", n.client.LocalAddr(), from)
				}
				n.transfer(false, 1)
			})
		})
	}
}

func TestSimOpensWhenRouteDiesAfterCookie(t *testing.T) {
	eachSpineNet(t, 2, rxd.Config{}, func(t *testing.T, n *spineNet) {
		n.After(60*time.Microsecond, func() { n.blackHole(n.client) })
		n.client.delivers(n.server, 1)
		if took := n.Elapsed(); took > maxStall || took < 50*time.Millisecond {
			t.Errorf("the first message took %v", took)
		}
	})
}

// Few of the search's exchanges get through, so it must not need several in a row.
func TestSimOpensRoundDeadRouteUnderLoss(t *testing.T) {
	for seed := range uint64(100) {
		n := newSpineNet(t, seed, spineSetting{}, rxd.Config{}, rxd.Config{})
		n.Hook = func(*sim.Datagram) bool { return n.Rand.Float64() >= 0.3 }
		n.blackHole(n.server)
		n.client.delivers(n.server, 1)
	}
}

// Copies of the responder's other Retry can use up the claim's tries before its cookie arrives.
func TestSimLateCookieStillProvesAClaim(t *testing.T) {
	n := newSimNet(t)
	client, server := n.pair()
	n.Hook = func(d *sim.Datagram) bool {
		switch h := simHeader(d); {
		case h.Type != wire.TypeRetry:
		case wire.RetryKind(h.Number) == wire.RetryForClaim:
			d.Delay = 100 * time.Microsecond
		case wire.RetryKind(h.Number) == wire.RetryClaimUnproved:
			for range 10 {
				n.Inject(*d)
			}
		}
		return d.From != client.LocalAddr()
	}
	client.send(server, []byte("hi"))
	from := server.receives([]byte("hi")).From
	if from.Port() != client.LocalAddr().Port() {
		t.Errorf("the server knows %v as %v", client.LocalAddr(), from)
	}
}

// A damaged Hello can draw a refusal, which a sealed opening must outlast.
func TestSimOpensRoundDeadRouteAfterRefusal(t *testing.T) {
	n := newSpineNet(t, 1, spineSetting{sealed: true}, rxd.Config{}, rxd.Config{})
	refused := false
	n.Hook = func(d *sim.Datagram) bool {
		if h := simHeader(d); h.Type == wire.TypeRetry && !refused {
			refused = true
			h.Type, h.Number = wire.TypeRefuse, uint64(wire.RefusedVersion)
			d.Data = h.Append(nil, nil)
			return true
		}
		return d.To != n.client.LocalAddr() || d.From != n.server.LocalAddr()
	}
	n.client.delivers(n.server, 1)
}

// The client's estimate is then far too short, and only an ack can correct it.
func TestSimLeavesDeadRouteAsRoundTripGrows(t *testing.T) {
	n := newSimNet(t)
	client, server := n.pair()
	client.delivers(server, 1)
	n.Faults.Delay = 20 * time.Millisecond
	n.Hook = func(d *sim.Datagram) bool { return d.From != server.LocalAddr() || d.To != client.LocalAddr() }
	for range 3 {
		client.delivers(server, 1)
	}
	if moves := client.Stats().RouteChanges; moves == 0 || moves > 4 {
		t.Errorf("the client moved %d times", moves)
	}
}

// A claim without its cookie must not take the place of the endpoint at that port.
func TestSimClaimNeedsProof(t *testing.T) {
	n := newSimNet(t)
	owner, server := n.pair()
	owner.delivers(server, 1)
	other := n.openOn(owner.host, rxd.Config{Addr: ":7001"})
	n.Hook = func(d *sim.Datagram) bool {
		var hello wire.Hello
		if h := simHeader(d); h.Type == wire.TypeHello && hello.Parse(d.Data[wire.HeaderLen:]) == nil {
			hello.Claim = wire.Claim{Port: 7000, Cookie: hello.Cookie}
			d.Data = h.Append(nil, hello.Append(nil))
		}
		return true
	}
	other.send(server, []byte("x"))
	if got := other.next(); got.Err == nil {
		t.Error("the session opened")
	}
	owner.delivers(server, 1)
}

func TestSimPauseMovesNothing(t *testing.T) {
	for _, paths := range []int{1, 4} {
		n := newSpineNet(t, 1, spineSetting{}, rxd.Config{Paths: paths}, rxd.Config{})
		for _, opened := range []bool{false, true} {
			n.server.host.Pause()
			n.After(300*time.Millisecond, n.server.host.Resume)
			if from := n.client.delivers(n.server, 100).From; from != n.client.LocalAddr() {
				t.Errorf("the server knows the client as %v", from)
			}
			n.Run(3 * time.Second)
			if moves, ports := n.client.Stats().RouteChanges, n.client.host.SparePorts(); moves != 0 || ports != paths-1 {
				t.Errorf("%d paths, opened %v: %d moves and %d spare ports", paths, opened, moves, ports)
			}
		}
	}
}

// A session on a detour no longer uses the address that it is known by.
func TestSimNewcomerAtAddressLeftBehind(t *testing.T) {
	for _, restarted := range []bool{true, false} {
		n := newSimNet(t)
		first, server := n.pair()
		name := first.delivers(server, 1)
		n.Hook = func(d *sim.Datagram) bool { return d.From != name.From }
		first.delivers(server, 1)
		n.Hook = nil
		port := ":7000"
		if restarted {
			first.crash()
		} else { // As if a NAT had given its port away.
			port = ":7001"
			n.Hook = func(d *sim.Datagram) bool {
				if d.From.Port() == 7001 {
					d.From = name.From
				} else if d.To == name.From {
					d.To = netip.AddrPortFrom(d.To.Addr(), 7001)
				}
				return true
			}
		}
		second := n.openOn(first.host, rxd.Config{Addr: port})
		second.delivers(server, 1)
		want := 2
		if restarted {
			want = 1
		} else {
			server.post(rxd.Op{Kind: rxd.OpSend, Peer: name.Peer, Buf: []byte("for the first")})
			first.receives([]byte("for the first"))
		}
		if got := server.Stats().Peers; got != want {
			t.Errorf("restarted %v: the server has %d sessions, want %d", restarted, got, want)
		}
	}
}

func TestSimStripesFindEverySpine(t *testing.T) {
	const size = 8 << 20
	for i, s := range spineSettings {
		for _, upload := range []bool{true, false} {
			// The wish of either side is enough.
			wishes := [2]rxd.Config{}
			wishes[i%2].Paths = spineCount
			n := newSpineNet(t, uint64(i), s, wishes[0], wishes[1])
			n.transfer(true, 1)
			for range 3 {
				n.transfer(upload, size)
			}
			if spines := size * 8 / n.transfer(upload, size).Seconds() / spineRate; spines < 3 {
				t.Errorf("%+v, upload %v: %.2f times a spine's rate, after %d moves", s, upload, spines, n.client.Stats().RouteChanges)
			}
		}
	}
}

func TestSimStripesLeaveDeadSpine(t *testing.T) {
	const size = 1 << 20
	for _, upload := range []bool{true, false} {
		eachSpineNet(t, 2, rxd.Config{Paths: 4}, func(t *testing.T, n *spineNet) {
			n.transfer(true, 1)
			usual := n.transfer(upload, size)
			n.blackHole(n.server)
			if stall := n.transfer(upload, size) - usual; stall > maxStall {
				t.Errorf("upload %v: the transfer stalled for %v", upload, stall)
			}
			for range 4 {
				n.transfer(upload, size)
			}
			stats, _ := n.client.PeerStats(n.client.handle(n.server))
			for i, p := range stats.Paths {
				if !p.Up {
					t.Errorf("upload %v: path %d is still down", upload, i)
				}
			}
		})
	}
}

func TestSimSparePortsAreBounded(t *testing.T) {
	const peers, bound = 40, 32
	n := newSimNet(t)
	client := n.open(rxd.Config{Paths: 8})
	for range peers {
		server := n.open(rxd.Config{})
		client.delivers(server, 1)
		n.Run(time.Millisecond)
		stats, _ := client.PeerStats(client.handle(server))
		ports := map[uint16]bool{}
		for _, p := range stats.Paths {
			ports[p.LocalPort] = p.Up
		}
		if len(ports) != 8 || client.host.SparePorts() > bound {
			t.Fatalf("a session has the ports %v, and the endpoint %d", ports, client.host.SparePorts())
		}
	}
	n.Run(2 * time.Minute)
	if left := client.host.SparePorts(); left != 0 {
		t.Errorf("%d ports outlive their sessions", left)
	}
}

func TestSimOnePathWithoutSparePorts(t *testing.T) {
	n := newSimNet(t)
	client, server := n.open(rxd.Config{Paths: 4}), n.open(rxd.Config{})
	client.host.NoSparePorts = true
	client.delivers(server, 1<<20)
	if stats, _ := client.PeerStats(client.handle(server)); len(stats.Paths) != 1 {
		t.Errorf("%d paths", len(stats.Paths))
	}
}

// countFlows counts the datagrams that go to an address, by their source.
func (n *simNet) countFlows(to netip.AddrPort) map[netip.AddrPort]int {
	flows := make(map[netip.AddrPort]int)
	n.Hook = func(d *sim.Datagram) bool {
		if d.To == to {
			flows[d.From]++
		}
		return true
	}
	return flows
}

func TestSimOpeningOnLongPathMakesFewFlows(t *testing.T) {
	n := newSimNet(t)
	n.Faults.Delay = 100 * time.Millisecond
	client, server := n.pair()
	flows := n.countFlows(server.LocalAddr())
	client.delivers(server, 1)
	if len(flows) > 4 {
		t.Errorf("the opening made %d flows", len(flows))
	}
}

func TestSimSilentAddressGetsFewDatagrams(t *testing.T) {
	n := newSimNet(t)
	client, server := n.pair()
	server.crash()
	flows := n.countFlows(server.LocalAddr())
	client.send(server, nil)
	client.isRefused("no answer")
	if own := flows[client.LocalAddr()]; own > 24 || len(flows) > 17 {
		t.Errorf("it got %d datagrams from the own port, and %d flows", own, len(flows))
	}
}
