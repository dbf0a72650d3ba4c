package udpx_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

var groups = []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff15::123")}

// headerField returns a function that reads a datagram sent to ip, at the port
// returned, and gives the field of its IP header that the options ask for.
func headerField(t *testing.T, nic *testnet.NIC, h *testnet.Host, ip netip.Addr, option4, option6 int) (uint16, func() int) {
	t.Helper()
	network, level, option := "udp4", unix.SOL_IP, option4
	if ip.Is6() {
		network, level, option = "udp6", unix.SOL_IPV6, option6
	}
	var conn *net.UDPConn
	var err error
	h.Do(func() {
		if ip.IsMulticast() {
			ifi, _ := net.InterfaceByName(nic.Name)
			conn, err = net.ListenMulticastUDP(network, ifi, &net.UDPAddr{IP: ip.AsSlice()})
		} else {
			conn, err = net.ListenUDP(network, nil)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	raw, _ := conn.SyscallConn()
	_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), level, option, 1) })
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Port(), func() int {
		t.Helper()
		control := make([]byte, 64)
		_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
		_, n, _, _, err := conn.ReadMsgUDP(make([]byte, 8), control)
		if err != nil || n == 0 {
			t.Fatalf("%d bytes of control messages: %v", n, err)
		}
		return int(control[unix.CmsgLen(0)])
	}
}

func TestDSCPSurvivesECN(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		d.DSCP = 26
		a := openIn(t, p.A, d, udpx.LinkConfig{})
		for _, ip := range []netip.Addr{p.B.IPv4, p.B.IPv6} {
			port, nextClass := headerField(t, p.B.NIC, p.B, ip, unix.IP_RECVTOS, unix.IPV6_RECVTCLASS)
			for i := range 120 { // Each run is long enough to become the socket's own setting.
				ecn := []udpx.ECN{udpx.NotECT, udpx.ECT0, udpx.NotECT}[i/40]
				linktest.Queue(a, udpx.Route{Peer: netip.AddrPortFrom(ip, port)}, []byte("x"), 1, udpx.Train{ECN: ecn})
				linktest.Flush(t, a)
				if d.Portable {
					ecn = udpx.NotECT
				}
				if got, want := nextClass(), 26<<2|int(ecn); got != want {
					t.Fatalf("datagram %d to %v has the traffic class %#x, want %#x", i, ip, got, want)
				}
			}
		}
	})
}

func TestMulticastTTL(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		for _, group := range groups {
			port, nextTTL := headerField(t, p.B.NIC, p.B, group, unix.IP_RECVTTL, unix.IPV6_RECVHOPLIMIT)
			for set, want := range map[int]int{0: 1, 8: 8, 255: 255} {
				d.Interface, d.MulticastTTL = p.A.Name, set
				linktest.Send(t, openIn(t, p.A, d, udpx.LinkConfig{}), udpx.Route{Peer: netip.AddrPortFrom(group, port)}, []byte("x"))
				if got := nextTTL(); got != want {
					t.Errorf("with MulticastTTL %d, a datagram to %v has %d", set, group, got)
				}
			}
		}
	})
}

func TestSubscribersShareAPort(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		cfg := udpx.LinkConfig{Addr: netip.MustParseAddrPort("[::]:7000")}
		shared := udpx.Sockets{Portable: d.Portable, ReuseAddr: true}
		subscribers := []udpx.Link{openIn(t, p.B, shared, cfg), openIn(t, p.B, shared, cfg)}
		sender := openIn(t, p.A, udpx.Sockets{Interface: p.A.Name}, udpx.LinkConfig{})
		for _, group := range groups {
			p.B.Do(func() {
				for _, s := range subscribers {
					if err := s.(udpx.Multicaster).JoinGroup(group, p.B.Name); err != nil {
						t.Error(err)
					}
				}
			})
			linktest.Send(t, sender, udpx.Route{Peer: netip.AddrPortFrom(group, 7000)}, []byte("x"))
			for _, s := range subscribers {
				linktest.Recv(t, s, 1)
			}
		}
		p.B.Do(func() {
			if _, err := d.Open(cfg); !errors.Is(err, syscall.EADDRINUSE) {
				t.Errorf("a link without ReuseAddr on their port: %v", err)
			}
		})
	})
}

func TestOptionsOutOfRange(t *testing.T) {
	for want, d := range map[string]udpx.Sockets{
		"Sockets.DSCP is 64": {DSCP: 64}, "Sockets.DSCP is -1": {DSCP: -1},
		"Sockets.MulticastTTL is 256": {MulticastTTL: 256}, "Sockets.MulticastTTL is -1": {MulticastTTL: -1},
		"Sockets.ReuseAddr": {ReuseAddr: true},
	} {
		cfg := linktest.On("127.0.0.1")
		cfg.Contexts = 2
		_, err := d.Open(cfg)
		wantError(t, err, want, nil)
	}
}
