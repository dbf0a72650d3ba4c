package diag

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

var (
	encrypted = rxd.Config{Addr: loopback, Secret: bytes.Repeat([]byte("0123456789abcdef"), 2)}
	fewPings  = MeshPings{Count: 2, Interval: MinMeshInterval, Timeout: patience}
)

func requestFor(o MeshPings, peers ...netip.AddrPort) *meshRequest {
	r := &meshRequest{MeshPings: o}
	for _, peer := range peers {
		r.Peers = append(r.Peers, Target{Addr: peer})
	}
	return r
}

func meshOf(o MeshPings, peers ...netip.AddrPort) []byte {
	return encodeRequest(request{Mesh: requestFor(o, peers...)})
}

func TestOnlyAServerWithASecretRunsAMesh(t *testing.T) {
	s, peer := startServer(t, ServerConfig{}), startServer(t, ServerConfig{})
	wantPeerError(t, s.raw(t, rxd.Config{}).start(meshOf(fewPings, peer.ep.LocalAddr())), "--secret-file")
	if n := peer.Report().Client.Packets; n > 0 {
		t.Errorf("the peer saw %d packets", n)
	}
}

func TestMeshRequestsAreBounded(t *testing.T) {
	client, remote := netip.MustParseAddrPort("192.0.2.1:5000"), netip.MustParseAddrPort("192.0.2.2:7471")
	if err := requestFor(fewPings, remote).check(client); err != nil {
		t.Fatal(err)
	}
	bad := []*meshRequest{
		requestFor(fewPings),
		requestFor(fewPings, slices.Repeat([]netip.AddrPort{remote}, meshBatch+1)...),
		requestFor(fewPings, netip.AddrPort{}),
		requestFor(MeshPings{0, time.Second, time.Second}, remote),
		requestFor(MeshPings{MaxMeshCount + 1, time.Second, time.Second}, remote),
		requestFor(MeshPings{1, 0, time.Second}, remote),
		requestFor(MeshPings{1, time.Second, time.Hour}, remote),
	}
	for _, peer := range []string{"127.0.0.1:7471", "[::ffff:127.0.0.1]:7471", "0.0.0.0:7471", "224.0.0.1:7471", "255.255.255.255:7471", "192.0.2.2:0"} {
		bad = append(bad, requestFor(fewPings, netip.MustParseAddrPort(peer)))
	}
	for _, r := range bad {
		if r.check(client) == nil {
			t.Errorf("%+v was accepted", r)
		}
	}
	longest := netip.MustParseAddrPort("[fe80:1111:2222:3333:4444:5555:6666:7777%interface-name0]:65535")
	named := meshRequest{MeshPings: MeshPings{MaxMeshCount, MaxMeshWait, MaxMeshWait}}
	named.Peers = slices.Repeat([]Target{{longest, strings.Repeat("n", 253)}}, meshBatch)
	if n := len(encodeRequest(request{Mesh: &named})); n > maxRequest {
		t.Errorf("a request with the longest names has %d bytes", n)
	}
}

func TestAMeshStopsWithItsClient(t *testing.T) {
	s := startServer(t, ServerConfig{Endpoint: encrypted})
	endless := meshOf(MeshPings{MaxMeshCount, time.Second, patience}, startServer(t, ServerConfig{Endpoint: encrypted}).ep.LocalAddr())
	c := s.raw(t, encrypted)
	for range maxMeshJobs {
		if err := c.start(endless); err != nil {
			t.Fatal(err)
		}
	}
	wantPeerError(t, c.start(endless), "busy")
	if err := c.Shutdown(c.ctx); err != nil {
		t.Fatal(err)
	}
	for range maxMeshJobs {
		select {
		case <-s.meshes:
		case <-time.After(patience):
			t.Fatal("a mesh goes on without its client")
		}
	}
}

func TestRowsOfSeveralBatches(t *testing.T) {
	hosts := make([]MeshHost, meshBatch+2)
	for i := range hosts {
		hosts[i].Addr = startServer(t, ServerConfig{Endpoint: encrypted}).ep.LocalAddr()
	}
	if err := Mesh(t.Context(), encrypted, hosts, fewPings); err != nil {
		t.Fatal(err)
	}
	for from, h := range hosts {
		for to, l := range h.Links {
			if h.Err != nil || (l == nil) != (from == to) || l != nil && (l.Received != fewPings.Count || l.Write == 0) {
				t.Fatalf("the link from %d to %d is %+v; %v", from, to, l, h.Err)
			}
		}
	}
}

// A mutedLink sends to one address alone.
type mutedLink struct {
	udpx.Link
	only  *atomic.Pointer[netip.AddrPort]
	muted bool
}

func (l *mutedLink) Reserve(r *udpx.Route, size int) []byte {
	l.muted = r.Peer != *l.only.Load()
	return l.Link.Reserve(r, size)
}

func (l *mutedLink) Commit(t udpx.Train) {
	if !l.muted {
		l.Link.Commit(t)
	}
}

func TestAMeshTellsWhichWayABlockGoes(t *testing.T) {
	t.Parallel()
	var client atomic.Pointer[netip.AddrPort]
	muted, asking := encrypted, encrypted
	muted.Driver = Wrapper{nil, func(l udpx.Link) udpx.Link { return &mutedLink{Link: l, only: &client} }}
	asking.Driver = Wrapper{nil, func(l udpx.Link) udpx.Link {
		client.Store(new(l.Info().LocalAddr))
		return l
	}}
	hosts := []MeshHost{
		{Target: Target{Addr: startServer(t, ServerConfig{Endpoint: encrypted}).ep.LocalAddr()}},
		{Target: Target{Addr: startServer(t, ServerConfig{Endpoint: muted, MeshDriver: muted.Driver}).ep.LocalAddr()}},
	}
	if err := Mesh(t.Context(), asking, hosts, MeshPings{1, MinMeshInterval, 2 * time.Second}); err != nil {
		t.Fatal(err)
	}
	there, back := hosts[0].Links[1], hosts[1].Links[0]
	if there == nil || back == nil || there.Error == "" || back.Error == "" || !there.Arrived || back.Arrived {
		t.Errorf("to the muted server %+v, and from it %+v", there, back)
	}
}

func TestRefusalsAreReportedSparingly(t *testing.T) {
	reports := 0
	w := refusalWatcher{report: func(any) { reports++ }}
	now := time.Now()
	for port := range uint16(10 * maxRefusals) {
		w.reportIfNew(Refusal{Client: netip.AddrPortFrom(netip.IPv6Loopback(), port)}, now)
	}
	for range 3 {
		w.reportIfNew(Refusal{}, now.Add(refusalPeriod))
	}
	if reports != maxRefusals+1 {
		t.Errorf("%d reports, want %d", reports, maxRefusals+1)
	}
}
