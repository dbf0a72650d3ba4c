package diag

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A MeshHost is a server of a mesh, and what it found out about the others.
type MeshHost struct {
	Target
	Err error // why it did not test all the others; if set beforehand, it takes no part

	Version string
	Silent  bool // the error came before any packet from the server
	// Links has an element for each host. It is nil for the host itself, and for
	// those that it did not test.
	Links []*MeshLink
}

// Mesh has each server test every other one, and fills in the hosts. It asks them
// all from one endpoint, and the error is about that alone.
func Mesh(ctx context.Context, endpoint rxd.Config, hosts []MeshHost, o MeshPings) error {
	var members []int
	listed := make(map[netip.AddrPort]bool)
	for i, h := range hosts {
		hosts[i].Links = make([]*MeshLink, len(hosts))
		if h.Err == nil {
			members, listed[h.Addr] = append(members, i), true
		}
	}
	var senders senderSet
	endpoint.Driver = Wrapper{endpoint.Driver, senders.watch}
	endpoint.PeerTimeout = max(o.Timeout, minPeerTimeout)
	endpoint.Accept = func(from netip.AddrPort) bool { return listed[from] }
	l, err := openLoop(endpoint)
	if err != nil {
		return err
	}
	defer l.close()
	var asking sync.WaitGroup
	for n, i := range members {
		asking.Go(func() {
			// Each starts with the one after itself, so that all are pinged equally at any time.
			h, others, req := &hosts[i], slices.Concat(members[n+1:], members[:n]), meshRequest{MeshPings: o}
			for _, to := range others {
				req.Peers = append(req.Peers, hosts[to].Target)
			}
			h.Err = l.askAbout(ctx, h, req, func(n int, link MeshLink) { h.Links[others[n]] = &link })
			if h.Err != nil && ctx.Err() != nil {
				h.Err = errors.New("interrupted before it had reported")
			}
			h.Silent = h.Err != nil && !senders.has(h.Addr)
		})
	}
	asking.Wait()
	for _, i := range members {
		asking.Go(func() { l.askWhatArrived(ctx, hosts, i, o) })
	}
	asking.Wait()
	return nil
}

// askWhatArrived asks a server whether the pings that it never answered had
// reached it. If they had, it is the way back that is blocked.
func (l *loop) askWhatArrived(ctx context.Context, hosts []MeshHost, to int, o MeshPings) {
	req := meshRequest{MeshPings: o, Recall: true}
	var unanswered []*MeshLink
	for from := range hosts {
		if link := hosts[from].Links[to]; link != nil && link.UnansweredPort != 0 && hosts[to].Err == nil {
			unanswered = append(unanswered, link)
			req.Peers = append(req.Peers, Target{Addr: netip.AddrPortFrom(hosts[from].Addr.Addr(), link.UnansweredPort)})
		}
	}
	// After an error the others are still known to be down, only not which way.
	_ = l.askAbout(ctx, &hosts[to], req, func(n int, link MeshLink) { unanswered[n].Arrived = link.Arrived })
}

// askAbout reports the link to each peer of the request, or to those before an error.
func (l *loop) askAbout(ctx context.Context, h *MeshHost, req meshRequest, report func(peer int, link MeshLink)) error {
	server, done := h.insert(l.ep.AV()), 0
	for req.Peers = range slices.Chunk(req.Peers, meshBatch) {
		started, err := l.ask(ctx, h.Target, server, request{Mesh: &req}, req.Timeout)
		if err != nil {
			return err
		}
		h.Version = started.Version
		ended, err := l.awaitReply(ctx, server, tagEnded)
		if err != nil {
			return err
		}
		if len(ended.Links) != len(req.Peers) {
			return PeerErrorf("the server reported on %d of %d peers", len(ended.Links), len(req.Peers))
		}
		for _, link := range ended.Links {
			report(done, link)
			done++
		}
	}
	return nil
}

// A senderSet is a link that notes which addresses have lately sent it anything.
// That tells a peer that is not there from one that refuses, or that cannot hear.
type senderSet struct {
	udpx.Link
	latest netip.AddrPort

	mu    sync.Mutex
	heard container.Recent[netip.AddrPort, bool]
}

func (s *senderSet) watch(l udpx.Link) udpx.Link {
	s.Link, s.heard.Limit = l, 4*maxClients
	return s
}

func (s *senderSet) Unwrap() udpx.Link { return s.Link }

func (s *senderSet) Recv(pkts []udpx.Packet) (int, error) {
	n, err := s.Link.Recv(pkts)
	for i := range n {
		if from := pkts[i].Route.Peer; from != s.latest {
			s.latest = from
			s.mu.Lock()
			s.heard.Put(from, true)
			s.mu.Unlock()
		}
	}
	return n, err
}

func (s *senderSet) has(from netip.AddrPort) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	heard, _ := s.heard.Get(from)
	return heard
}

// The limits of a mesh. They bound what one request can make a server send.
const (
	MaxMeshCount    = 10_000
	MinMeshInterval = time.Millisecond
	MaxMeshWait     = time.Minute // for the interval, and for the timeout

	// meshBatch is the most peers in one request. The server pings them all at once,
	// with one ping in flight to each. A heavier load would measure the servers' CPUs.
	meshBatch = 8
	// maxMeshJobs is the most requests that a server works on at once.
	maxMeshJobs = 4
	// maxLinkError bounds the text of one link's error, and so a reply.
	maxLinkError = 300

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
	Peers []Target `json:"peers"`
	// Recall asks for no pings, but whether any packet has come from each peer.
	Recall bool `json:"recall,omitempty"`
}

func (r *meshRequest) check(client netip.AddrPort) error {
	switch {
	case len(r.Peers) < 1 || len(r.Peers) > meshBatch:
		return fmt.Errorf("%d peers are outside 1 to %d", len(r.Peers), meshBatch)
	case r.Count < 1 || r.Count > MaxMeshCount:
		return fmt.Errorf("%d pings are outside 1 to %d", r.Count, MaxMeshCount)
	case r.Interval < MinMeshInterval || r.Interval > MaxMeshWait:
		return fmt.Errorf("an interval of %v is outside %v to %v", r.Interval, MinMeshInterval, MaxMeshWait)
	case r.Timeout <= 0 || r.Timeout > MaxMeshWait:
		return fmt.Errorf("a timeout of %v is outside 0 to %v", r.Timeout, MaxMeshWait)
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
	// Loss is the share of the packets that did not get through on the way out.
	// Loss on the way back shows in the link of the other direction.
	Loss           float64 `json:"loss"`
	Median         Micros  `json:"rtt_p50_us,omitempty"`
	Max            Micros  `json:"rtt_max_us,omitempty"`
	Write          Micros  `json:"write_us,omitempty"`        // the least time that 1 MiB took
	Unfinished     bool    `json:"unfinished,omitempty"`      // the wait for the first write ended before it did
	MaxPayload     int     `json:"max_payload,omitempty"`     // the size of packet that the writes came to use
	UnansweredPort uint16  `json:"unanswered_port,omitempty"` // the pings' own, if no packet came back
	Arrived        bool    `json:"blocked_back,omitempty"`    // the other server received the unanswered pings
	Error          string  `json:"error,omitempty"`
}

// MeshServed says that other servers have been tested for a client.
type MeshServed struct {
	Client netip.AddrPort `json:"peer"`
	Peers  uint64         `json:"hosts"`
}

// startMesh begins to test other servers for a client, or refuses to.
func (s *Server) startMesh(ctx context.Context, client av.Addr, from netip.AddrPort, req *meshRequest) {
	err := ErrMeshNeedsProof
	if demandsProof(s.cfg.Endpoint) {
		err = req.check(from)
	}
	if err == nil && s.meshJobs.TryGo(func() error { return s.runMesh(ctx, client, from, req) }) {
		s.reply(client, tagStarted, reply{Version: Version()})
		return
	}
	why := cmp.Or(ErrorText(err), "the server is busy with other meshes: try later")
	s.reply(client, tagStarted, reply{Error: "refused the mesh: " + why})
	s.cfg.Log(Refusal{Client: from, Reason: why})
}

// runMesh answers a request, and stops early if the client goes away.
func (s *Server) runMesh(ctx context.Context, client av.Addr, from netip.AddrPort, req *meshRequest) error {
	links := make([]MeshLink, len(req.Peers))
	if req.Recall {
		for i, peer := range req.Peers {
			links[i].Arrived = s.senders.has(peer.Addr)
		}
	} else {
		watched, cancel := context.WithCancel(ctx)
		go func() {
			defer cancel()
			_, _ = s.ep.Do(watched, control(rxd.OpRecv, tagUnused, client, nil))
		}()
		s.testPeers(watched, req, links)
		cancel()
		s.cfg.Log(MeshServed{from, uint64(len(req.Peers))})
	}
	ctx, cancel := context.WithTimeout(ctx, MaxMeshWait)
	defer cancel()
	_, err := s.ep.Do(ctx, control(rxd.OpSend, tagEnded, client, encode(reply{Links: links})))
	return err
}

func (s *Server) testPeers(ctx context.Context, req *meshRequest, links []MeshLink) {
	var pinging sync.WaitGroup
	clients := make([]*Client, len(req.Peers))
	for i, peer := range req.Peers {
		c, err := s.dialPeer(peer, req.Timeout)
		if err != nil {
			links[i].Loss, links[i].Error = 1, linkError(err)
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
}

func (s *Server) dialPeer(peer Target, timeout time.Duration) (*Client, error) {
	own := s.cfg.Endpoint
	endpoint := rxd.Config{
		Addr: ClientAddress(peer.Addr.Addr()), Driver: s.cfg.MeshDriver,
		Secret: own.Secret, OtherSecrets: own.OtherSecrets, TLS: own.TLS, KeyLog: own.KeyLog,
		Spin: -1, // Spinning endpoints would delay each other, and that would show as round trip.
	}
	// A server that listens on one address is tested at it, so it tests from it too.
	if ip := s.ep.LocalAddr().Addr(); ip.IsGlobalUnicast() && ip.Is4() == peer.Addr.Addr().Is4() {
		endpoint.Addr = netip.AddrPortFrom(ip, 0).String()
	}
	return Dial(ClientConfig{Server: peer, Endpoint: endpoint, Timeout: timeout})
}

func linkError(err error) string { return fmt.Sprintf("%.*s", maxLinkError, ErrorText(err)) }

func (l *MeshLink) ping(ctx context.Context, c *Client, o MeshPings) {
	pings, err := c.Ping(ctx, Test{Op: Send, Size: meshPingSize, Window: 1}, PingOptions{Count: o.Count, Interval: o.Interval})
	report := c.Report()
	l.Sent, l.Received, l.Error = pings.Sent, pings.Received, linkError(err)
	l.Loss = 1 - float64(l.Received)/float64(max(l.Sent+report.Client.Lost(), 1))
	if pings.Received > 0 {
		l.Median, l.Max = pings.P50, pings.Max
	}
	if !report.Client.heard() {
		l.UnansweredPort = report.Link.LocalAddr.Port()
	}
}

// write times the writes. Their failure does not make the link down, since its pings were answered.
func (l *MeshLink) write(ctx context.Context, c *Client) {
	began := time.Now()
	writes, _ := c.Ping(ctx, Test{Op: Write, Size: meshWriteSize, Window: 1},
		PingOptions{Count: meshWrites, Duration: meshWriteTime, Flood: true, Interval: Forever})
	switch {
	case writes.Sent == 0:
		return
	case writes.Received == 0:
		l.Write, l.Unfinished = InMicros(time.Since(began)), true
	default:
		l.Write = writes.Min
	}
	for _, path := range c.Report().Paths {
		l.MaxPayload = max(l.MaxPayload, path.MaxPayload)
	}
}
