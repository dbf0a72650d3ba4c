package diag

import (
	"cmp"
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

	// meshBatch is the most peers in one request. The server pings them all at once,
	// with one ping in flight to each. A heavier load would measure the servers' CPUs.
	meshBatch = 8
	// maxMeshJobs is the most requests that a server works on at once.
	maxMeshJobs = 4
	// maxLinkError bounds the text of one link's error, and so a reply.
	maxLinkError = 300
	maxMeshReply = 64 << 10

	meshPingSize = 64
	// After the pings come a few writes of meshWriteSize, for up to meshWriteTime.
	// They show the link's rate and the largest packet that it carries.
	meshWrites, meshWriteSize, meshWriteTime = 4, 1 << 20, 250 * time.Millisecond
)

// ErrMeshNeedsProof refuses a mesh to an endpoint that anyone may talk to.
//
// The proof of belonging to the servers' group does two jobs. A server's own
// endpoint demands it, so whoever has delivered a request holds it. The endpoints
// from which it pings demand it too, so a host that lacks it gets nothing but
// attempts to open a session.
var ErrMeshNeedsProof = errors.New("a mesh needs the same --secret-file, or --cert and --ca, on the servers and on the client")

func demandsProof(cfg rxd.Config) bool { return cfg.Secret != nil || cfg.TLS != nil }

// MeshPings say how a server tests each of its peers.
type MeshPings struct {
	Count    uint64        `json:"count"`
	Interval time.Duration `json:"interval_ns"`
	Timeout  time.Duration `json:"timeout_ns"` // for an answer
}

// A meshRequest asks a server to ping other servers.
type meshRequest struct {
	MeshPings
	Peers []meshPeer `json:"peers"`
	// Recall asks for no pings, but whether any packet has come from each peer.
	Recall bool `json:"recall,omitempty"`
}

type meshPeer struct {
	Addr netip.AddrPort `json:"addr"`
	Name string         `json:"name,omitempty"` // what its certificate must have, in place of the address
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
		switch ip := peer.Addr.Addr().Unmap(); {
		case ip.IsLoopback() && !client.Addr().IsLoopback():
			return fmt.Errorf("%q means the client's host to the client, and this host to the server", peer.Addr)
		case peer.Addr.Port() == 0 || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast() && !ip.IsLoopback():
			return fmt.Errorf("%q is not the address of one server", peer.Addr)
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

	// Write is the least time that 1 MiB took. If Unfinished, the wait ended first.
	Write      time.Duration `json:"write_ns"`
	Unfinished bool          `json:"unfinished,omitempty"`
	MaxPayload int           `json:"max_payload"` // the size of packet that the writes came to use

	// UnansweredPort is where the pings were sent from, if no packet came back.
	// Arrived says that the other server received them all the same.
	UnansweredPort uint16 `json:"unanswered_port,omitempty"`
	Arrived        bool   `json:"arrived,omitempty"`
}

// Loss returns the share of the packets that did not get through.
func (l MeshLink) Loss() float64 {
	if l.Received == 0 {
		return 1
	}
	tries := float64(max(l.Sent, l.Received)) + float64(l.Lost)
	return 1 - float64(l.Received)/tries
}

// startMesh begins to test other servers for a client, or refuses to.
func (s *Server) startMesh(ctx context.Context, client av.Addr, from netip.AddrPort, req *meshRequest) {
	if err := s.admitMesh(from, req); err != nil {
		s.reply(client, tagStarted, reply{Error: "refused the mesh: " + err.Error()})
		s.cfg.Log.Refusal(Refusal{Client: from, Reason: err.Error()})
		return
	}
	s.reply(client, tagStarted, reply{Version: Version()})
	if req.Recall {
		links := make([]MeshLink, len(req.Peers))
		for i, peer := range req.Peers {
			links[i].Arrived = s.senders.has(peer.Addr)
		}
		s.reply(client, tagEnded, reply{Links: links})
		return
	}
	s.meshCount.Add(1)
	s.meshJobs.Go(func() {
		defer s.meshCount.Add(-1)
		links := s.testPeers(ctx, client, req)
		s.cfg.Log.Mesh(from, len(req.Peers))
		sending, cancel := context.WithTimeout(ctx, MaxMeshTimeout)
		defer cancel()
		// A failure means that the client has gone, and there is nobody to tell.
		_, _ = s.ep.Do(sending, rxd.Op{
			Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tagEnded, Peer: client, Buf: encode(reply{Links: links}),
		})
	})
}

func (s *Server) admitMesh(from netip.AddrPort, req *meshRequest) error {
	switch {
	case !demandsProof(s.cfg.Endpoint):
		return ErrMeshNeedsProof
	case s.meshCount.Load() >= maxMeshJobs:
		return errors.New("the server is busy with other meshes: try later")
	}
	return req.check(from)
}

// testPeers tests all the peers of a request, and stops early if the client goes away.
func (s *Server) testPeers(ctx context.Context, client av.Addr, req *meshRequest) []MeshLink {
	var watching, pinging sync.WaitGroup
	defer watching.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watching.Go(func() {
		defer cancel()
		_, _ = s.ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tagUnused, Peer: client})
	})
	links, clients := make([]MeshLink, len(req.Peers)), make([]*Client, len(req.Peers))
	for i, peer := range req.Peers {
		c, err := s.dialPeer(peer, req.Timeout)
		if err != nil {
			links[i].fail(err)
			continue
		}
		defer c.Close()
		clients[i] = c
		pinging.Go(func() { links[i].ping(ctx, c, req.MeshPings) })
	}
	pinging.Wait()
	for i, c := range clients { // They take turns, or they would share this host's link.
		if links[i].Error == "" {
			links[i].write(ctx, c)
		}
	}
	return links
}

func (s *Server) dialPeer(peer meshPeer, timeout time.Duration) (*Client, error) {
	own := s.cfg.Endpoint
	endpoint := rxd.Config{
		Addr: ClientAddress(peer.Addr.Addr()), Driver: s.cfg.MeshDriver,
		Secret: own.Secret, OtherSecrets: own.OtherSecrets, TLS: own.TLS, KeyLog: own.KeyLog,
		Spin: -1, // Spinning endpoints would delay each other, and that would show as round trip.
	}
	// A server that listens on one address is tested at it, so it tests from it too.
	if ip := s.Link().LocalAddr.Addr(); ip.IsGlobalUnicast() && ip.Is4() == peer.Addr.Addr().Is4() {
		endpoint.Addr = netip.AddrPortFrom(ip, 0).String()
	}
	return Dial(ClientConfig{Server: peer.Addr, Name: peer.Name, Endpoint: endpoint, Timeout: timeout})
}

func (l *MeshLink) fail(err error) {
	l.Error = fmt.Sprintf("%.*s", maxLinkError, Printable(err.Error()))
}

func (l *MeshLink) ping(ctx context.Context, c *Client, o MeshPings) {
	pings, err := c.Ping(ctx, PingOptions{Test: Test{Op: Send, Size: meshPingSize, Window: 1}, Count: o.Count, Interval: o.Interval})
	report := c.Report()
	l.Sent, l.Received, l.Lost = pings.Sent, pings.Received, report.Client.Lost()
	l.Median, l.Max = pings.RTT.Percentile(50), pings.RTT.Max
	if err != nil {
		l.fail(err)
	}
	if !report.Answered() {
		l.UnansweredPort = report.Link.LocalAddr.Port()
	}
}

// write times the writes. Their failure does not make the link down, since its pings were answered.
func (l *MeshLink) write(ctx context.Context, c *Client) {
	began := time.Now()
	writes, _ := c.Ping(ctx, PingOptions{
		Test: Test{Op: Write, Size: meshWriteSize, Window: 1}, Count: meshWrites, Duration: meshWriteTime, Flood: true, Interval: Forever,
	})
	if writes.Sent == 0 {
		return
	}
	l.Write, l.Unfinished = cmp.Or(writes.RTT.Min, time.Since(began)), writes.Received == 0
	for _, path := range c.Report().Paths {
		l.MaxPayload = max(l.MaxPayload, path.MaxPayload)
	}
}
