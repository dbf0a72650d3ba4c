package routes

import (
	"errors"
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

// A sandboxedLink gives one spare port, and then acts as if its process had entered a sandbox.
type sandboxedLink struct{ opened, closed []uint16 }

func (l *sandboxedLink) OpenPort() (uint16, error) {
	if len(l.opened) > 0 {
		return 0, errors.ErrUnsupported
	}
	l.opened = append(l.opened, 7)
	return 7, nil
}

func (l *sandboxedLink) ClosePort(port uint16) { l.closed = append(l.closed, port) }

func TestPortsCloseAfterTheLinkRefusesMore(t *testing.T) {
	link := new(sandboxedLink)
	ports := Ports{Link: link}
	if first, second := ports.Draw(start), ports.Draw(start); first != 7 || second != 7 {
		t.Errorf("it drew ports %d and %d", first, second)
	}
	ports.Expire(start.Add(portLinger))
	if !slices.Equal(link.closed, link.opened) {
		t.Errorf("it opened %v and closed %v", link.opened, link.closed)
	}
}
