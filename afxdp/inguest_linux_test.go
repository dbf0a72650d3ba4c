package afxdp

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A guest has the namespaces that the tests in the virtual machine share. Each
// test leaves them as it found them.
type guest struct {
	virtio, peer guestHost // zero-copy virtio, with two queues and with one
	plain        guestHost // virtio without zero-copy
	igb          guestHost // two Intel cards

	server netip.AddrPort // an echo server on the peer's sockets
}

func testInGuest(t *testing.T) {
	g := guest{
		virtio: newGuestHost(t, cardVirtio), peer: newGuestHost(t, cardPeer),
		plain: newGuestHost(t, cardPlain), igb: newGuestHost(t, cardIgb0, cardIgb1),
	}
	g.server = startServer(t, g.peer, udpx.Sockets{}, g.peer.addr).LocalAddr()
	t.Run("Module", g.testModule)
	// The rest need zero-copy, which works in this guest; see kernelCommandLine.
	must(t, unix.Mount("none", "/sys/module/virtio_net", "tmpfs", 0, ""))
	t.Run("Virtio", g.testVirtio)
	t.Run("Fallback", g.testFallback)
	t.Run("Conformance", func(t *testing.T) { conform(t, g.virtio, g.peer, auto("eth0"), g.virtio.addr, g.peer.addr) })
	t.Run("DownAndUp", g.testDownAndUp)
	t.Run("Igb", g.testIgb)
	t.Run("VLAN", g.testVLAN)
	t.Run("Bond", g.testBond)
	t.Run("LACP", g.testLACP)
	t.Run("Jumbo", g.testJumbo)
}

func startServer(t *testing.T, h host, d udpx.Driver, a netip.Addr) *rxd.Endpoint {
	ep := openRxd(t, h, rxd.Config{}, d, netip.AddrPortFrom(a, 0))
	serveEcho(t, ep)
	return ep
}

// auto returns a driver that sends even bulk traffic as frames.
func auto(iface string) Driver {
	return Driver{Interface: iface, Frames: 1024, Endpoints: 2, Sockets: udpx.Sockets{NoGSO: true}}
}

func inMode(m Mode, d Driver) Driver {
	d.Mode = m
	return d
}

// echoOver makes a verified rxd transfer, checks that the named link carried it,
// and returns the link's counters.
func echoOver(t *testing.T, name string, h host, d Driver, local netip.Addr, server netip.AddrPort) map[string]uint64 {
	t.Helper()
	l := echo(t, h, d, local, server, 300_000)
	if info := l.Info(); info.Name != name {
		t.Fatalf("the transfer used %+v, want %s", info, name)
	}
	if name != "sockets" {
		wantMostlyFramed(t, l.Stats())
	}
	return l.Stats().Extra
}

// awaitCarrier waits until interfaces are up. Attaching a program resets igb.
func awaitCarrier(t *testing.T, h host, names ...string) {
	t.Helper()
	for _, name := range names {
		linktest.Until(t, "a carrier on "+name, func() (up bool) {
			time.Sleep(10 * time.Millisecond)
			configureNamed(t, h, name, func(l netlink.Link) error {
				up = l.Attrs().OperState == netlink.OperUp
				return nil
			})
			return up
		})
	}
}

// addLink makes an interface that lasts as long as the test.
func addLink(t *testing.T, h host, l netlink.Link, addrs ...netip.Addr) {
	t.Helper()
	var err error
	h.Do(func() {
		err = netlink.LinkAdd(l)
		for _, a := range addrs {
			err = errors.Join(err, raise(l, a))
		}
	})
	must(t, err)
	t.Cleanup(func() { configureNamed(t, h, l.Attrs().Name, netlink.LinkDel) })
}

// addVLAN makes a VLAN, and returns its name and its two addresses.
func addVLAN(t *testing.T, h guestHost, parent string, id int) (name string, v4, v6 netip.Addr) {
	t.Helper()
	vlan := &netlink.Vlan{LinkAttrs: netlink.NewLinkAttrs(), VlanId: id}
	vlan.Name = fmt.Sprint("vlan", id)
	configureNamed(t, h, parent, func(l netlink.Link) error {
		vlan.ParentIndex = l.Attrs().Index
		return nil
	})
	last := h.addr.As4()[3]
	v4, v6 = netip.AddrFrom4([4]byte{10, byte(id), 0, last}), netip.MustParseAddr(fmt.Sprintf("2001:db8:%d::%d", id, last))
	addLink(t, h, vlan, v4, v6)
	awaitCarrier(t, h, vlan.Name)
	return vlan.Name, v4, v6
}

// withoutAddress takes the address off a host's eth0 until the test ends.
func withoutAddress(t *testing.T, h guestHost) {
	configure(t, h, func(l netlink.Link) error { return netlink.AddrDel(l, addrOn(h.addr)) })
	t.Cleanup(func() { configure(t, h, func(l netlink.Link) error { return raise(l, h.addr) }) })
}

func (g guest) testModule(t *testing.T) {
	const reason = "unless it is built into the kernel"
	h, d := g.peer, auto("eth0")
	wantLink(t, h, d, "sockets", reason)
	wantLink(t, h, inMode(Best, d), "xdp-copy", reason)
	wantLink(t, h, inMode(ZeroCopy, d), "", reason)
}

func (g guest) testVirtio(t *testing.T) {
	h, d := g.virtio, Driver{Interface: "eth0"}
	setQueues(t, h, 2)
	wantLink(t, h, d, "xdp-zerocopy", "")
	if r, _ := probe(h, d); r.Queues != 2 || r.Driver != "virtio_net" {
		t.Errorf("Probe = %+v, want 2 queues of virtio_net", r)
	}
	if counters := echoOver(t, "xdp-zerocopy", h, d, h.addr, g.server); counters["rx_busy_polls"] == 0 {
		t.Errorf("the driver was never polled: %v", counters)
	}
	contexts := openContexts(t, h, d, h.addr, 3)
	wantContextsSteered(t, open(t, g.peer, auto("eth0"), g.peer.addr), contexts)
	wantLink(t, h, small, "", "already has the interface open as xdp-zerocopy")
}

func (g guest) testFallback(t *testing.T) {
	const reason = "VIRTIO_F_ACCESS_PLATFORM"
	h, d := g.plain, auto("eth0")
	wantLink(t, h, d, "sockets", reason)
	wantLink(t, h, inMode(ZeroCopy, d), "", reason)
	wantLink(t, h, inMode(Best, d), "xdp-copy", reason)
	echoOver(t, "sockets", h, d, h.addr, g.server)

	// The card has four queues, of which the guest uses one for its one processor.
	l := open(t, h, inMode(Best, d), h.addr)
	if got := l.Info().Fallback; !strings.Contains(got, "added queues") {
		t.Errorf("Fallback = %q, want it to name the added queues", got)
	}
	must(t, l.Close())
	setQueues(t, h, 4)
	echoOver(t, "xdp-copy", h, inMode(Best, d), h.addr, g.server)
}

// setQueues does what "ethtool -L eth0 combined n" does.
func setQueues(t *testing.T, h host, n uint32) {
	channels := [9]uint32{unix.ETHTOOL_GCHANNELS}
	ethtool(t, h, &channels)
	channels[0], channels[8] = unix.ETHTOOL_SCHANNELS, n
	ethtool(t, h, &channels)
}

// setRxRing does what "ethtool -G eth0 rx n" does.
func setRxRing(t *testing.T, h host, n uint32) {
	rings := [9]uint32{unix.ETHTOOL_GRINGPARAM}
	ethtool(t, h, &rings)
	rings[0], rings[5] = unix.ETHTOOL_SRINGPARAM, n
	ethtool(t, h, &rings)
}

func (g guest) testDownAndUp(t *testing.T) {
	r := rig{a: open(t, g.virtio, auto("eth0"), g.virtio.addr), b: open(t, g.peer, auto("eth0"), g.peer.addr)}
	r.settle(t)
	linktest.Queue(r.a, linktest.To(r.b), make([]byte, 100), 1, udpx.Train{})
	configure(t, g.virtio, netlink.LinkSetDown)
	linktest.Flush(t, r.a)
	configure(t, g.virtio, netlink.LinkSetUp)
	r.settle(t)
	audit(t, r.a, r.b, linktest.To(r.b))
}

func (g guest) testIgb(t *testing.T) {
	h, d := g.igb, auto("eth0")
	setQueues(t, h, 4)
	setRxRing(t, h, 4096) // more than the endpoints' rings together
	defer setRxRing(t, h, 256)
	if r, err := probe(h, d); err != nil || r.Link != "xdp-zerocopy" || r.Driver != "igb" || r.Queues != 4 {
		t.Errorf("Probe = %+v, %v; want zero-copy on 4 queues of igb", r, err)
	}
	x := open(t, h, d, h.addr)
	awaitCarrier(t, h, "eth0")
	counters := echoOver(t, "xdp-zerocopy", h, d, h.addr, g.server)
	if counters["xdp_rx_fill_ring_empty_descs"]+counters["rx_wakeups"] > 0 {
		t.Errorf("the driver ran short of frames: %v", counters)
	}

	// This card splits trains itself, so bulk traffic leaves by the socket.
	d.Sockets.NoGSO = false
	// Bulk needs two trains within a millisecond, which an emulated host does not always manage.
	for try := 0; try < 8 && counters["tx_bulk_packets"] == 0; try++ {
		counters = echoOver(t, "xdp-zerocopy", h, d, h.addr, g.server)
	}
	if counters["tx_bulk_packets"] == 0 {
		t.Errorf("nothing went as bulk: %v", counters)
	}
	if l := open(t, h, d, h.addr); !l.Info().GSO {
		t.Errorf("Info = %+v, want GSO", l.Info())
	}

	// The card picks a queue by a hash of the addresses alone. That is linear and
	// has a random key, so addresses that differ in few bits may miss some queues.
	busy, random := make(map[int]bool), rand.New(rand.NewPCG(1, 2))
	for tries := 0; len(busy) < 4 && tries < 100; tries++ {
		bits := random.Uint32()
		source := netip.AddrFrom4([4]byte{10, byte(bits >> 16), byte(bits >> 8), 1 + byte(bits%254)})
		configure(t, g.peer, func(l netlink.Link) error { return netlink.AddrAdd(l, addrOn(source)) })
		s := open(t, g.peer, udpx.Sockets{}, source)
		linktest.Send(t, s, linktest.To(x), source.AsSlice())
		busy[awaitQueue(t, x)] = true
		if got := linktest.Recv(t, x, 1)[0]; !slices.Equal(got.Data, source.AsSlice()) {
			t.Errorf("got %v from %v", got.Data, source)
		}
		configure(t, g.peer, func(l netlink.Link) error { return netlink.AddrDel(l, addrOn(source)) })
	}
	if len(busy) != 4 {
		t.Errorf("frames came only on queues %v", busy)
	}
}

// igb strips a frame's tag before XDP sees it, and virtio does not.
func (g guest) testVLAN(t *testing.T) {
	withoutAddress(t, g.igb)
	wantLink(t, g.igb, auto("eth0"), "sockets", "it has no address")
	name, v4, v6 := addVLAN(t, g.igb, "eth0", 10)
	_, peer4, peer6 := addVLAN(t, g.peer, "eth0", 10)
	wantLink(t, g.igb, auto("eth0"), "sockets", "name its VLAN instead (vlan10)")
	if r, err := probe(g.igb, auto(name)); err != nil || r.Link != "xdp-zerocopy" || !strings.Contains(r.Reason, "run on eth0") {
		t.Errorf("Probe = %+v, %v; want zero-copy on eth0", r, err)
	}

	// A second VLAN keeps the cards open, and shares them with the first.
	second, _, _ := addVLAN(t, g.igb, "eth0", 20)
	_, _, far := addVLAN(t, g.peer, "eth0", 20)
	a, b := open(t, g.igb, auto(second), netip.Addr{}), open(t, g.peer, auto(second), far)
	if !a.(*link).legs[0].nic.hasVLANs.Load() {
		t.Error("the NIC would be left checksums")
	}
	awaitCarrier(t, g.igb, name, second)
	settle(t, a, b, linktest.To(b))
	settle(t, b, a, deliver(t, a, b, linktest.To(b), a.MaxPayload(linktest.To(b))).Route)

	// The kernel at the far end accepts only frames with the right tag.
	server := startServer(t, g.peer, udpx.Sockets{}, peer6)
	echoOver(t, "xdp-zerocopy", g.igb, auto(name), v6, server.LocalAddr())

	server = startServer(t, g.peer, auto(name), peer4)
	echoOver(t, "xdp-zerocopy", g.igb, auto(name), v4, server.LocalAddr())
	wantMostlyFramed(t, server.Stats().Link)
}

// addBond makes bond0 of the named members, with the given address.
func addBond(t *testing.T, h host, mode netlink.BondMode, addr netip.Addr, members ...string) {
	t.Helper()
	bond := netlink.NewLinkBond(netlink.NewLinkAttrs())
	bond.Name, bond.Mode, bond.Miimon = "bond0", mode, 100
	if mode == netlink.BOND_MODE_802_3AD {
		bond.LacpRate = netlink.BOND_LACP_RATE_FAST
	}
	addLink(t, h, bond, addr)
	for _, name := range members {
		configureNamed(t, h, name, func(l netlink.Link) error {
			return errors.Join(netlink.LinkSetDown(l), netlink.LinkSetMaster(l, bond))
		})
	}
}

// awaitActive waits until l takes that many of its NICs to carry traffic, and
// returns them.
func awaitActive(t *testing.T, l udpx.Link, n int) (active []int) {
	t.Helper()
	linktest.Until(t, fmt.Sprint(n, " active members"), func() bool {
		time.Sleep(10 * time.Millisecond)
		state := l.(*link).dev.watcher.State()
		active = state.Active
		return state.Up && len(active) == n
	})
	return active
}

func (g guest) testBond(t *testing.T) {
	h, d := g.igb, auto("bond0")
	withoutAddress(t, h)
	t.Run("unsupported", func(t *testing.T) {
		addBond(t, h, netlink.BOND_MODE_BALANCE_ALB, h.addr)
		wantLink(t, h, d, "sockets", "a bond in balance-alb mode")
	})

	addBond(t, h, netlink.BOND_MODE_ACTIVE_BACKUP, h.addr, "eth0", "eth1")
	wantLink(t, h, auto("eth1"), "sockets", "it is a member of bond0")
	if r, err := probe(h, d); err != nil || r.Link != "xdp-zerocopy" || !strings.Contains(r.Reason, "run on eth0, eth1") {
		t.Errorf("Probe = %+v, %v; want zero-copy on both members", r, err)
	}
	x, peer := open(t, h, d, h.addr), open(t, g.peer, auto("eth0"), g.peer.addr)
	awaitCarrier(t, h, "eth0", "eth1", "bond0")
	echoOver(t, "xdp-zerocopy", h, d, h.addr, g.server)

	name, v4, _ := addVLAN(t, h, "bond0", 30)
	_, peer4, _ := addVLAN(t, g.peer, "eth0", 30)
	tagged := rig{a: open(t, h, auto(name), v4), b: open(t, g.peer, auto(name), peer4)}
	tagged.settle(t)

	// The open links follow a failover.
	first := awaitActive(t, x, 1)[0]
	configureNamed(t, h, fmt.Sprint("eth", first), netlink.LinkSetDown)
	linktest.Until(t, "the other member", func() bool { return awaitActive(t, x, 1)[0] != first })
	rig{a: x, b: peer}.settle(t)
	tagged.settle(t)
	must(t, tagged.a.Close())
	echoOver(t, "xdp-zerocopy", h, d, h.addr, g.server)
}

// LACP needs a partner, so this joins two bonds by veths. Both members carry
// traffic at once, on several queues, and no peer may be lost.
func (g guest) testLACP(t *testing.T) {
	members := []string{"veth0", "veth1"}
	for _, name := range members {
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName, veth.PeerNamespace = name, name, netlink.NsFd(g.peer.ns)
		veth.NumRxQueues, veth.NumTxQueues = 2, 2
		addLink(t, g.plain, veth)
	}
	near, far := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
	addBond(t, g.plain, netlink.BOND_MODE_802_3AD, near, members...)
	addBond(t, g.peer, netlink.BOND_MODE_802_3AD, far, members...)
	d := inMode(Best, auto("bond0"))
	wantLink(t, g.plain, d, "xdp-copy", "its device veth0: the veth driver has no zero-copy")
	x, y := open(t, g.plain, d, near), open(t, g.peer, d, far)
	awaitActive(t, x, 2)
	awaitActive(t, y, 2)
	rig{a: x, b: y}.settle(t)
	must(t, y.Close())

	const peers = 32
	used := make(map[int]bool)
	tx0, rx0 := framed(x)
	for range peers {
		s := open(t, g.peer, udpx.Sockets{}, far)
		r := deliver(t, s, x, linktest.To(x), 100).Route
		deliver(t, x, s, r, 100)
		used[x.(*link).paths.find(&r).leg] = true
		must(t, s.Close())
	}
	if tx, rx := framed(x); tx-tx0 != peers || rx-rx0 != peers || len(used) != 2 {
		t.Errorf("of %d peers, %d were heard by XDP and %d answered, through members %v", peers, rx-rx0, tx-tx0, used)
	}
}

// Neither card has zero-copy for long frames. virtio has copy mode for them.
func (g guest) testJumbo(t *testing.T) {
	for _, h := range []host{g.virtio, g.igb, g.peer} {
		configure(t, h, func(l netlink.Link) error { return netlink.LinkSetMTU(l, 9000) })
		defer configure(t, h, func(l netlink.Link) error { return netlink.LinkSetMTU(l, 1500) })
		awaitCarrier(t, h, "eth0")
	}
	d := auto("eth0")
	wantLink(t, g.igb, d, "sockets", "the igb driver has zero-copy up to an MTU of 3046, and the MTU is 9000")
	wantLink(t, g.igb, inMode(Best, d), "", "the igb driver takes XDP up to an MTU of 3046")
	echoOver(t, "sockets", g.igb, d, g.igb.addr, g.server)

	generic := inMode(Copy, d)
	generic.Generic = true
	wantLink(t, g.virtio, inMode(Best, d), "xdp-copy", "and the MTU is 9000")
	for h, d := range map[guestHost]Driver{g.virtio: inMode(Best, d), g.igb: generic} {
		if counters := echoOver(t, "xdp-copy", h, d, h.addr, g.server); counters["rx_multi_buffer"] == 0 {
			t.Errorf("no long frame arrived: %v", counters)
		}
	}
}
