package routes

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/udpx"
)

const start = clock.Instant(time.Hour)

func TestLoopbackRailsOfARemotePeerAreSkipped(t *testing.T) {
	addr := netip.MustParseAddrPort
	ours := []netip.AddrPort{addr("192.0.2.2:1"), addr("127.0.0.2:1")}
	for peer, want := range map[string]int{"192.0.2.1:7": 0, "127.0.0.3:7": 1} {
		got := PairRails(udpx.Route{Peer: addr(peer)}, ours, []netip.AddrPort{addr(peer), addr("127.0.0.1:53")})
		if len(got) != want {
			t.Errorf("a peer at %s gets the further routes %v", peer, got)
		}
	}
}

func TestRailIsPairedWithTheNearestAddressOfItsFamily(t *testing.T) {
	addr := netip.MustParseAddrPort
	ours := []netip.AddrPort{addr("192.0.2.2:1"), addr("[::2]:1"), addr("10.1.0.2:1"), addr("[2001:db8::2]:1")}
	theirs := []netip.AddrPort{addr("10.2.0.1:7"), addr("10.1.0.1:7"), addr("[2001:db8::1]:7")}
	got := PairRails(udpx.Route{Peer: addr("192.0.2.1:7")}, ours, theirs)
	if len(got) != 2 || got[0].Peer != theirs[2] || got[1].Peer != theirs[1] {
		t.Errorf("the further routes are %v", got)
	}
}

func TestSilentAddressGetsFewDraws(t *testing.T) {
	var s OpeningSearch
	var at []int64
	for s.Start(start); s.At.Sub(start) < 10*time.Second; s.Advance(s.At, time.Second) {
		at = append(at, s.At.Sub(start).Milliseconds())
	}
	if want := []int64{12, 16, 20, 250, 254, 262, 270, 278, 286, 302, 318, 636, 1272, 2544, 5088}; !slices.Equal(at, want) {
		t.Errorf("it draws at %v ms, want %v", at, want)
	}
}

func TestFutileMovesSlowTheSearchUntilAnAck(t *testing.T) {
	var s Search
	wait := func() time.Duration {
		s.OnSilence(start, 0, time.Second)
		return s.At.Sub(start)
	}
	s.OnMoved()
	s.OnMoved()
	if got := wait(); got != 4*SearchAfter {
		t.Errorf("after two moves it waits %v", got)
	}
	s.OnAck()
	if got := wait(); got != SearchAfter {
		t.Errorf("after an ack it waits %v", got)
	}
}
