package afxdp

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/netdev"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

// requireESP returns a policy under which only encrypted traffic passes from src to dst.
func requireESP(dir netlink.Dir, src, dst netip.Addr) *netlink.XfrmPolicy {
	host := func(a netip.Addr) *net.IPNet {
		return &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(a.BitLen(), a.BitLen())}
	}
	return &netlink.XfrmPolicy{Dir: dir, Src: host(src), Dst: host(dst), Tmpls: []netlink.XfrmPolicyTmpl{
		{Src: src.AsSlice(), Dst: dst.AsSlice(), Proto: netlink.XFRM_PROTO_ESP, Mode: netlink.XFRM_MODE_TRANSPORT},
	}}
}

func changePolicy(t *testing.T, h host, change func(*netlink.XfrmPolicy) error, p *netlink.XfrmPolicy) {
	t.Helper()
	var err error
	h.Do(func() { err = change(p) })
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		testnet.Skip(t, "this kernel has no IPsec")
	}
	must(t, err)
}

func TestAutoStaysOnSocketsUnderIPsec(t *testing.T) {
	p := newPair(t, testnet.Config{})
	changePolicy(t, p.A, netlink.XfrmPolicyAdd, requireESP(netlink.XFRM_DIR_OUT, p.A.IPv6, p.B.IPv6))
	wantLink(t, p.A, Driver{Interface: "eth0"}, "sockets", "IPsec policy")
	wantLink(t, p.A, small, "xdp-copy", "IPsec policy")
}

func TestPoliciesThatAreNotOurs(t *testing.T) {
	p := newPair(t, testnet.Config{})
	tcp := requireESP(netlink.XFRM_DIR_OUT, p.A.IPv4, p.B.IPv4)
	tcp.Proto = unix.IPPROTO_TCP
	bypass := requireESP(netlink.XFRM_DIR_IN, p.B.IPv4, p.A.IPv4)
	bypass.Tmpls = nil
	for _, policy := range []*netlink.XfrmPolicy{
		tcp, bypass,
		requireESP(netlink.XFRM_DIR_FWD, p.A.IPv4, p.B.IPv4),
		requireESP(netlink.XFRM_DIR_OUT, netip.MustParseAddr("10.9.9.9"), p.B.IPv4),
	} {
		changePolicy(t, p.A, netlink.XfrmPolicyAdd, policy)
		p.A.Do(func() {
			if iface, err := netdev.Lookup("eth0"); err != nil || iface.UnderIPsec {
				t.Fatalf("%v counts (error %v)", policy, err)
			}
		})
	}
}

// steeredDestinations counts the rules that the kernel holds for the program on h's interface.
func steeredDestinations(t *testing.T, h host) (n int) {
	t.Helper()
	prog, err := ebpf.NewProgramFromID(ebpf.ProgramID(programOn(t, h)))
	must(t, err)
	defer prog.Close()
	info, err := prog.Info()
	must(t, err)
	ids, _ := info.MapIDs()
	rules, err := ebpf.NewMapFromID(ids[0]) // The program uses it first.
	must(t, err)
	defer rules.Close()
	if rules.Type() != ebpf.Hash {
		t.Fatalf("the first map is %v", rules)
	}
	var key, rule []byte
	for entries := rules.Iterate(); entries.Next(&key, &rule); {
		n++
	}
	return n
}

// No key is installed, so the kernel lets nothing pass that a policy covers.
func TestPolicyAddedLaterIsEnforced(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true, NoTxChecksum: true})
	x, peer := open(t, p.A, small, p.A.IPv4), open(t, p.B, udpx.Sockets{}, p.B.IPv4)
	for _, c := range []struct {
		policy   *netlink.XfrmPolicy
		from, to udpx.Link
	}{
		{requireESP(netlink.XFRM_DIR_OUT, p.A.IPv4, p.B.IPv4), x, peer},
		{requireESP(netlink.XFRM_DIR_IN, p.B.IPv4, p.A.IPv4), peer, x},
	} {
		settle(t, c.from, c.to, linktest.To(c.to))
		linktest.Until(t, "the link to be on XDP", func() bool { return steeredDestinations(t, p.A) == 1 })
		changePolicy(t, p.A, netlink.XfrmPolicyAdd, c.policy)
		linktest.Until(t, "the link to leave XDP", func() bool { return steeredDestinations(t, p.A) == 0 })
		if got := x.Info().Fallback; !strings.Contains(got, "IPsec policy") {
			t.Errorf("Fallback is %q", got)
		}
		linktest.Queue(c.from, linktest.To(c.to), []byte("plain text"), 10, udpx.Train{})
		linktest.Flush(t, c.from)
		linktest.Quiet(t, c.to)
		changePolicy(t, p.A, netlink.XfrmPolicyDel, c.policy)
		settle(t, c.from, c.to, linktest.To(c.to))
	}
}
