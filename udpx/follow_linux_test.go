package udpx_test

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func TestInterfaceIsMadeAnew(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		d.Interface = p.A.Name // It has that name in both hosts.
		a, b := openIn(t, p.A, d, udpx.LinkConfig{}), openIn(t, p.B, d, udpx.LinkConfig{})
		group := netip.MustParseAddr("239.1.2.3")
		p.B.Do(func() {
			member, _ := udpx.As[udpx.Multicaster](b)
			if err := member.JoinGroup(group, p.B.Name); err != nil {
				t.Fatal(err)
			}
		})
		for range 2 {
			p.B.Recreate()
			for _, to := range []netip.Addr{p.B.IPv4, p.B.IPv6, group} {
				linktest.Until(t, "a datagram to "+to.String(), func() bool {
					linktest.Queue(a, routeTo(to, b), []byte(to.String()), len(to.String()), udpx.Train{})
					a.Flush(func(udpx.Failure) {})
					time.Sleep(time.Millisecond)
					got := linktest.Poll(t, b)
					return len(got) > 0 && string(got[len(got)-1].Data) == to.String()
				})
			}
		}
	})
}

func TestInterfaceThatCannotBeFollowedBreaksTheLink(t *testing.T) {
	udpx.RefuseReopening(t, syscall.EPERM)
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		d.Interface = p.B.Name
		b, sleeper := openIn(t, p.B, d, udpx.LinkConfig{}), linktest.NewSleeper(t)
		if sleeper.Arm(b) {
			t.Fatal("the link has work already")
		}
		p.B.Recreate()
		woken := sleeper.Park(10 * time.Second)
		_, err := b.Recv(make([]udpx.Packet, 1))
		if !woken || !errors.Is(err, syscall.EPERM) || !strings.Contains(err.Error(), p.B.Name) {
			t.Errorf("woken: %v; Recv: %v", woken, err)
		}
	})
}

func TestContextsKeepTheirSteeringOnANewInterface(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	a := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{})
	for i, ip := range []netip.Addr{{}, p.B.IPv4} {
		addr := netip.AddrPortFrom(ip, uint16(9000+i))
		contexts := openContexts(t, p.B, udpx.Sockets{Interface: p.B.Name}, addr, 3)
		to := routeTo(p.B.IPv4, contexts[0])
		for range 2 {
			p.B.Recreate()
			for number, l := range contexts {
				linktest.Until(t, "a datagram at its context", func() bool {
					linktest.Queue(a, to, []byte{byte(number)}, 1, udpx.Train{})
					a.Flush(func(udpx.Failure) {})
					time.Sleep(time.Millisecond)
					return len(linktest.Poll(t, l)) > 0
				})
				for len(linktest.Poll(t, l)) > 0 {
				}
			}
			expectSteering(t, a, to, contexts)
			linktest.Send(t, a, to, []byte{1})
			before := []uint64{contexts[0].Stats().RxPackets, contexts[1].Stats().RxPackets, contexts[2].Stats().RxPackets}
			linktest.Recv(t, contexts[1], 1)
			before[1]++
			for number, l := range contexts {
				if got := l.Stats().RxPackets; got != before[number] {
					t.Errorf("context %d counts %d datagrams, want %d", number, got, before[number])
				}
			}
		}
	}
}

func TestMaxPayloadOnANewInterface(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	b := openIn(t, p.B, udpx.Sockets{Interface: p.B.Name}, udpx.LinkConfig{})
	p.B.Recreate()
	linktest.Until(t, "the interface's MTU", func() bool { return b.MaxPayload(routeTo(p.A.IPv4, b)) == 1472 })
}

func TestLinkThatOnlySendsFollowsItsInterface(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		b := openIn(t, p.B, d, udpx.LinkConfig{})
		d.Interface = p.A.Name
		a := openIn(t, p.A, d, udpx.LinkConfig{})
		for round := range byte(3) {
			p.B.Recreate()
			linktest.Until(t, "a datagram", func() bool {
				linktest.Queue(a, routeTo(p.B.IPv4, b), []byte{round}, 1, udpx.Train{})
				a.Flush(func(udpx.Failure) {})
				got := linktest.Poll(t, b)
				return len(got) > 0 && got[0].Data[0] == round
			})
		}
	})
}

func TestSparePortsFollowTheInterface(t *testing.T) {
	testnet.CheckDescriptors(t)
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		a := openIn(t, p.A, d, udpx.LinkConfig{})
		d.Interface = p.B.Name
		b := openIn(t, p.B, d, udpx.LinkConfig{})
		spare := openPort(t, b)
		p.B.Recreate()
		linktest.Until(t, "a datagram at the spare port", func() bool {
			linktest.Queue(a, udpx.Route{Peer: netip.AddrPortFrom(p.B.IPv4, spare)}, []byte{1}, 1, udpx.Train{})
			a.Flush(func(udpx.Failure) {})
			got := linktest.Poll(t, b)
			return len(got) > 0 && got[0].Route.Port == spare
		})
	})
}
