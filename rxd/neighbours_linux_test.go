package rxd_test

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// The dead peers share few addresses, since the kernel's table of neighbours
// belongs to the whole machine.
func TestDeadNeighboursDoNotFillTheSocket(t *testing.T) {
	const peers, hosts, firstHost = 2000, 100, 100
	for name, family := range map[string]int{"IPv4": 0, "IPv6": 1} {
		t.Run(name, func(t *testing.T) {
			n := testnet.NewPair(t, testnet.Config{})
			for _, ip := range []string{"ipv4", "ipv6"} {
				// The kernel holds on to their datagrams for longer than the test may take.
				n.A.Sysctl("net."+ip+".neigh."+n.A.Name+".retrans_time_ms", "60000")
			}
			added4, added6 := n.B.AddAddrs()
			known, unknown := [...]netip.Addr{n.B.IPv4, n.B.IPv6}[family], [...]netip.Addr{added4, added6}[family]
			a := openInHost(t, n.A, rxd.Config{Addr: ":0", Driver: udpx.Sockets{SendBuffer: 208 << 10}, PeerTimeout: time.Minute})
			b := openInHost(t, n.B, rxd.Config{Addr: ":0"})
			ctx, cancel := context.WithTimeout(t.Context(), rxdtest.Patience)
			defer cancel()
			send := func(ip netip.Addr) {
				to, err := a.AV().Insert(netip.AddrPortFrom(ip, b.LocalAddr().Port()))
				rxdtest.Must(t, err)
				rxdtest.Must(t, a.Send(ctx, to, nil))
			}

			send(known)
			for i := range peers {
				address := known.AsSlice()
				address[len(address)-1] = byte(firstHost + i%hosts)
				ip, _ := netip.AddrFromSlice(address)
				dead, err := a.AV().Insert(netip.AddrPortFrom(ip, uint16(7000+i/hosts)))
				rxdtest.Must(t, err)
				_, err = a.Post(rxd.Op{Kind: rxd.OpSend, Peer: dead})
				rxdtest.Must(t, err)
			}
			for a.Stats().PacketsSent < 3*peers {
				send(known)
				time.Sleep(time.Millisecond)
			}
			send(unknown)
			if s := a.Stats(); s.Limited.Socket > 0 || s.Drops["send_failed"] == 0 {
				t.Errorf("the socket was full for %v, with the drops %v", s.Limited.Socket, s.Drops)
			}
		})
	}
}
