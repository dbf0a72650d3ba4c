package diag

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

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
	endpoint.Driver = wrapper{endpoint.Driver, senders.watch}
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
			h := &hosts[i]
			// Each starts with the one after itself, so that all are pinged equally at any time.
			h.Err = l.askForRow(ctx, hosts, h, slices.Concat(members[n+1:], members[:n]), o)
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

func (l *loop) askForRow(ctx context.Context, hosts []MeshHost, h *MeshHost, others []int, o MeshPings) error {
	req := meshRequest{MeshPings: o}
	for _, i := range others {
		req.Peers = append(req.Peers, hosts[i].Target)
	}
	links, err := l.askAbout(ctx, h, req)
	for n := range links {
		h.Links[others[n]] = &links[n]
	}
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted before it had reported")
	}
	return err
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
	links, _ := l.askAbout(ctx, &hosts[to], req) // The others are still known to be down, only not which way.
	for n := range links {
		unanswered[n].Arrived = links[n].Arrived
	}
}

// askAbout returns a link for each peer of the request, or for those before an error.
func (l *loop) askAbout(ctx context.Context, h *MeshHost, req meshRequest) (links []MeshLink, err error) {
	server, err := l.insert(h.Target)
	if err != nil {
		return nil, err
	}
	for req.Peers = range slices.Chunk(req.Peers, meshBatch) {
		started, err := l.ask(ctx, h.Target, server, request{Mesh: &req}, req.Timeout)
		if err != nil {
			return links, err
		}
		h.Version = started.Version
		ended, err := l.awaitReply(ctx, server, tagEnded)
		if err != nil {
			return links, err
		}
		if len(ended.Links) != len(req.Peers) {
			return links, PeerErrorf("the server reported on %d of %d peers", len(ended.Links), len(req.Peers))
		}
		links = append(links, ended.Links...)
	}
	return links, nil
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
