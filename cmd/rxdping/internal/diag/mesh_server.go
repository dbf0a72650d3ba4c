package diag

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// The limits of a mesh. They bound what one request can make a server send.
const (
	MaxMeshCount    = 10_000
	MinMeshInterval = time.Millisecond
	MaxMeshInterval = time.Minute
	MaxMeshTimeout  = time.Minute

	// meshBatch is the most peers in one request, so that it fits a control message.
	meshBatch = 32
	// meshNamedBatch is that for peers with names, which may have 253 bytes each.
	meshNamedBatch = 8
	// meshPeersAtOnce is how many of them a server pings at a time, with one ping
	// in flight to each. A heavier load would measure the servers' CPUs.
	meshPeersAtOnce = 8
	// maxMeshJobs is the most requests that a server works on at once.
	maxMeshJobs = 4
	// maxLinkError bounds the text of one link's error, and so a reply.
	maxLinkError = 300
	maxMeshReply = 64 << 10

	meshPingSize = 64
)

// MeshPings say how a server tests each of its peers.
type MeshPings struct {
	Count    uint64        `json:"count"`
	Interval time.Duration `json:"interval_ns"`
	Timeout  time.Duration `json:"timeout_ns"` // for an answer
}

// A meshRequest asks a server to ping other servers.
type meshRequest struct {
	MeshPings
	Peers []netip.AddrPort `json:"peers"`
	// Names are what the certificates of some of them must have, in place of the address.
	Names map[netip.AddrPort]string `json:"names,omitempty"`
}

func (r *meshRequest) check(client netip.AddrPort) error {
	switch {
	case len(r.Peers) < 1 || len(r.Peers) > meshBatch:
		return fmt.Errorf("%d peers are outside 1 to %d", len(r.Peers), meshBatch)
	case r.Count < 1 || r.Count > MaxMeshCount:
		return fmt.Errorf("%d pings are outside 1 to %d", r.Count, MaxMeshCount)
	case r.Interval < MinMeshInterval || r.Interval > MaxMeshInterval:
		return fmt.Errorf("an interval of %v is outside %v to %v", r.Interval, MinMeshInterval, MaxMeshInterval)
	case r.Timeout <= 0 || r.Timeout > MaxMeshTimeout:
		return fmt.Errorf("a timeout of %v is outside 0 to %v", r.Timeout, MaxMeshTimeout)
	}
	for _, peer := range r.Peers {
		if err := checkMeshPeer(peer, client); err != nil {
			return err
		}
	}
	return nil
}

// A MeshLink is what one server found when it pinged another.
type MeshLink struct {
	Sent     uint64 `json:"sent"`
	Received uint64 `json:"received"`
	// Lost counts the packets that had to be sent again on the way out. Loss on
	// the way back shows in the link of the other direction.
	Lost   uint64        `json:"lost"`
	Median time.Duration `json:"median_ns"`
	Max    time.Duration `json:"max_ns"`
	Error  string        `json:"error,omitempty"`
}

// Loss returns the share of the packets that did not get through.
func (l MeshLink) Loss() float64 {
	if l.Received == 0 {
		return 1
	}
	tries := float64(max(l.Sent, l.Received)) + float64(l.Lost)
	return 1 - float64(l.Received)/tries
}

// MeshServed describes a request to test other servers that is over.
type MeshServed struct {
	Client netip.AddrPort
	Peers  int
}

// startMesh begins to test other servers for a client, or refuses to.
func (s *Server) startMesh(ctx context.Context, client av.Addr, from netip.AddrPort, req *meshRequest) {
	endpoint, err := s.admitMesh(from, req)
	if err != nil {
		s.reply(client, tagStarted, reply{Error: "refused the mesh: " + err.Error()})
		s.cfg.OnRefusal(Refusal{from, err.Error()})
		return
	}
	s.reply(client, tagStarted, reply{Version: Version()})
	s.meshCount.Add(1)
	s.meshJobs.Go(func() {
		defer s.meshCount.Add(-1)
		links := s.pingPeers(ctx, client, endpoint, req)
		s.cfg.OnMesh(MeshServed{from, len(req.Peers)})
		sending, cancel := context.WithTimeout(ctx, MaxMeshTimeout)
		defer cancel()
		// A failure means that the client has gone, and there is nobody to tell.
		_, _ = s.ep.Do(sending, rxd.Op{
			Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tagEnded, Peer: client, Buf: encode(reply{Links: links}),
		})
	})
}

func (s *Server) admitMesh(from netip.AddrPort, req *meshRequest) (rxd.Config, error) {
	endpoint, err := meshEndpoint(s.cfg.Endpoint)
	if err != nil {
		return endpoint, err
	}
	if s.meshCount.Load() >= maxMeshJobs {
		return endpoint, errors.New("the server is busy with other meshes: try later")
	}
	endpoint.Driver = s.cfg.MeshDriver
	return endpoint, req.check(from)
}

// pingPeers tests all the peers of a request, and stops early if the client goes away.
func (s *Server) pingPeers(ctx context.Context, client av.Addr, endpoint rxd.Config, req *meshRequest) []MeshLink {
	ctx, cancel := context.WithCancel(ctx)
	var watching, pinging sync.WaitGroup
	watching.Go(func() {
		defer cancel()
		_, _ = s.ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tagUnused, Peer: client})
	})
	links := make([]MeshLink, len(req.Peers))
	slots := make(chan struct{}, meshPeersAtOnce)
	for i, peer := range req.Peers {
		slots <- struct{}{}
		pinging.Go(func() {
			defer func() { <-slots }()
			links[i] = s.pingPeer(ctx, endpoint, peer, req.Names[peer], req.MeshPings)
		})
	}
	pinging.Wait()
	cancel()
	watching.Wait()
	return links
}

func (s *Server) pingPeer(ctx context.Context, endpoint rxd.Config, peer netip.AddrPort, name string, o MeshPings) MeshLink {
	if ctx.Err() != nil {
		return MeshLink{Error: "the server was stopped"}
	}
	// A server that listens on one address is tested at it, so it tests from it too.
	endpoint.Addr = ClientAddress(peer.Addr())
	if own := s.Link().LocalAddr.Addr(); own.IsGlobalUnicast() && own.Is4() == peer.Addr().Is4() {
		endpoint.Addr = netip.AddrPortFrom(own, 0).String()
	}
	// Spinning endpoints would delay each other, and that would show as round trip.
	endpoint.Spin = -1
	failure := func(err error) string { return fmt.Sprintf("%.*s", maxLinkError, Printable(err.Error())) }
	c, err := Dial(ClientConfig{Server: peer, Name: name, Endpoint: endpoint, Timeout: o.Timeout})
	if err != nil {
		return MeshLink{Error: failure(err)}
	}
	defer c.Close()
	pings, err := c.Ping(ctx, PingOptions{
		Test: Test{Op: Send, Size: meshPingSize, Window: 1}, Count: o.Count, Interval: o.Interval,
	})
	link := MeshLink{
		Sent: pings.Sent, Received: pings.Received, Lost: c.Report().Client.Lost(),
		Median: pings.RTT.Percentile(50), Max: pings.RTT.Max,
	}
	if err != nil {
		link.Error = failure(err)
	}
	return link
}
