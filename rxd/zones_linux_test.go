package rxd_test

import (
	"net"
	"net/netip"
	"strconv"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func addLinkLocal(t *testing.T, h *testnet.Host, addr netip.Addr) {
	var err error
	h.Do(func() {
		link := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: h.Index}}
		prefix := &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(64, 128)}
		err = netlink.AddrAdd(link, &netlink.Addr{IPNet: prefix, Flags: unix.IFA_F_NODAD})
	})
	rxdtest.Must(t, err)
}

func TestReceiveNamesAPeerByEitherSpellingOfItsZone(t *testing.T) {
	const port = 7000
	n := testnet.NewPair(t, testnet.Config{})
	ipA, ipB := netip.MustParseAddr("fe80::a"), netip.MustParseAddr("fe80::b")
	addLinkLocal(t, n.A, ipA)
	addLinkLocal(t, n.B, ipB)
	for _, zone := range []string{n.A.Name, strconv.Itoa(n.A.Index)} {
		t.Run(zone, func(t *testing.T) {
			addrA := netip.AddrPortFrom(ipA.WithZone(n.B.Name), port)
			a := openInHost(t, n.A, rxd.Config{Addr: ":" + strconv.Itoa(port)})
			b := openInHost(t, n.B, rxd.Config{Addr: netip.AddrPortFrom(ipB.WithZone(n.B.Name), port).String()})
			sender, err := a.AV().Insert(netip.AddrPortFrom(ipB.WithZone(zone), port))
			rxdtest.Must(t, err)
			receiver, err := b.AV().Insert(addrA)
			rxdtest.Must(t, err)

			ctx := rxdtest.Context(t)
			rxdtest.Must(t, b.Send(ctx, receiver, nil))
			entry, err := a.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Peer: sender})
			if err != nil || entry.Peer != sender {
				t.Errorf("the receive got a message from %v, want %v (error %v)", entry.Peer, sender, err)
			}
		})
	}
}
