package diag

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

var (
	encrypted = rxd.Config{Addr: loopback, Secret: []byte(strings.Repeat("s", rxd.SecretLen))}
	fewPings  = MeshPings{Count: 2, Interval: MinMeshInterval, Timeout: patience}
)

func meshOf(o MeshPings, peers ...netip.AddrPort) []byte {
	return encodeRequest(request{Mesh: &meshRequest{o, peers, nil}})
}

func TestOnlyAServerWithASecretRunsAMesh(t *testing.T) {
	s, peer := startServer(t, ServerConfig{}), startServer(t, ServerConfig{})
	wantPeerError(t, s.raw(t, rxd.Config{}).start(meshOf(fewPings, peer.Link().LocalAddr)), "--secret-file")
	if n := peer.Report().Client.Packets; n > 0 {
		t.Errorf("the peer saw %d packets", n)
	}
}

func TestMeshRequestsAreBounded(t *testing.T) {
	client, remote := netip.MustParseAddrPort("192.0.2.1:5000"), netip.MustParseAddrPort("192.0.2.2:7471")
	if err := (&meshRequest{fewPings, []netip.AddrPort{remote}, nil}).check(client); err != nil {
		t.Fatal(err)
	}
	bad := []meshRequest{
		{fewPings, nil, nil},
		{fewPings, slices.Repeat([]netip.AddrPort{remote}, meshBatch+1), nil},
		{fewPings, []netip.AddrPort{{}}, nil},
		{MeshPings{0, time.Second, time.Second}, []netip.AddrPort{remote}, nil},
		{MeshPings{MaxMeshCount + 1, time.Second, time.Second}, []netip.AddrPort{remote}, nil},
		{MeshPings{1, 0, time.Second}, []netip.AddrPort{remote}, nil},
		{MeshPings{1, time.Second, time.Hour}, []netip.AddrPort{remote}, nil},
	}
	for _, peer := range []string{"127.0.0.1:7471", "[::ffff:127.0.0.1]:7471", "0.0.0.0:7471", "224.0.0.1:7471", "255.255.255.255:7471", "192.0.2.2:0"} {
		bad = append(bad, meshRequest{fewPings, []netip.AddrPort{netip.MustParseAddrPort(peer)}, nil})
	}
	for _, r := range bad {
		if r.check(client) == nil {
			t.Errorf("%+v was accepted", r)
		}
	}
	longest := netip.MustParseAddrPort("[fe80:1111:2222:3333:4444:5555:6666:7777%interface-name0]:65535")
	if n := len(meshOf(fewPings, slices.Repeat([]netip.AddrPort{longest}, meshBatch)...)); n > maxControl {
		t.Errorf("a full request has %d bytes", n)
	}
	named := meshRequest{MeshPings{MaxMeshCount, MaxMeshInterval, MaxMeshTimeout}, nil, make(map[netip.AddrPort]string)}
	for i := range uint16(meshNamedBatch) {
		peer := netip.AddrPortFrom(longest.Addr(), 65535-i)
		named.Peers, named.Names[peer] = append(named.Peers, peer), strings.Repeat("n", 253)
	}
	if n := len(encodeRequest(request{Mesh: &named})); n > maxControl {
		t.Errorf("a request with the longest names has %d bytes", n)
	}
}

func TestAMeshStopsWithItsClient(t *testing.T) {
	done := make(chan MeshServed, maxMeshJobs)
	s := startServer(t, ServerConfig{Endpoint: encrypted, OnMesh: func(m MeshServed) { done <- m }})
	endless := meshOf(MeshPings{MaxMeshCount, time.Second, patience}, startServer(t, ServerConfig{Endpoint: encrypted}).Link().LocalAddr)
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
		case <-done:
		case <-time.After(patience):
			t.Fatal("a mesh goes on without its client")
		}
	}
}

func TestARowOfSeveralBatches(t *testing.T) {
	var servers []netip.AddrPort
	for range meshBatch + 3 {
		servers = append(servers, startServer(t, ServerConfig{Endpoint: encrypted}).Link().LocalAddr)
	}
	ep, err := rxd.Open(encrypted)
	if err != nil {
		t.Fatal(err)
	}
	defer ep.Close()
	const self = 5
	row := askForRow(t.Context(), ep, servers, nil, self, fewPings)
	for i, l := range row.Links {
		if row.Err != nil || (l == nil) != (i == self) || l != nil && l.Received != fewPings.Count {
			t.Fatalf("link %d is %+v; %v", i, l, row.Err)
		}
	}
}

func TestRefusalsAreReportedSparingly(t *testing.T) {
	reports := 0
	w := refusalWatcher{report: func(Refusal) { reports++ }}
	now := time.Now()
	for port := range uint16(10 * maxRefusals) {
		w.refused(netip.AddrPortFrom(netip.IPv6Loopback(), port), wire.RefusedFull, now)
	}
	for range 3 {
		w.refused(netip.AddrPort{}, wire.RefusedFull, now.Add(refusalPeriod))
	}
	if reports != maxRefusals+1 {
		t.Errorf("%d reports, want %d", reports, maxRefusals+1)
	}
}

// A server of the first protocol ignores fields that it does not know, and
// refuses any other version.
func TestAnOldServerRefusesOnlyWhatItWouldGetWrong(t *testing.T) {
	for test, want := range map[Test]int{
		{Mode: Forward, Op: Read, Size: 1, Window: 1, BitRate: 1, Count: 1}: firstProtocol,
		{Mode: Bidir, Op: Send, Size: 1, Window: 1}:                         firstProtocol,
		{Mode: Reverse, Op: Send, Size: 1, Window: 1, BitRate: 1}:           latestProtocol,
		{Mode: Bidir, Op: Send, Size: 1, Window: 1, Count: 1}:               latestProtocol,
	} {
		if r, err := parseRequest(tagStart, startOf(test)); err != nil || r.Version != want {
			t.Errorf("%+v has version %d, %v; want %d", test, r.Version, err, want)
		}
	}
	_, err := parseReply([]byte(`{"error":"refused the test: the server speaks version 1 of rxdping's tests, and the client 2"}`))
	wantPeerError(t, err, "upgrade")
}
