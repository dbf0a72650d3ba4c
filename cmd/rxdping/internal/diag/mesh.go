package diag

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/decode/recent"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A MeshHost is a server of a mesh, and what it found out about the others.
type MeshHost struct {
	Server netip.AddrPort
	Name   string // that Server was looked up by, if any; its certificate must have it
	Err    error  // why it did not test all the others; if set beforehand, it takes no part

	Version string
	Silent  bool // the error came before any packet from the server
	// Links has an element for each host. It is nil for the host itself, and for
	// those that it did not test.
	Links []*MeshLink
}

// A mesh asks the servers, all from one endpoint.
type mesh struct {
	MeshPings
	ep    *rxd.Endpoint
	hosts []MeshHost
}

// Mesh has each server test every other one, and fills in the hosts. The error is
// about the local endpoint alone.
func Mesh(ctx context.Context, endpoint rxd.Config, hosts []MeshHost, o MeshPings) error {
	var members []int
	listed := make(map[netip.AddrPort]bool)
	for i, h := range hosts {
		hosts[i].Links = make([]*MeshLink, len(hosts))
		if h.Err == nil {
			members, listed[h.Server] = append(members, i), true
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
	m := mesh{o, l.ep, hosts}
	var asking sync.WaitGroup
	for n, i := range members {
		asking.Go(func() {
			h := &hosts[i]
			// Each starts with the one after itself, so that all are pinged equally at any time.
			h.Err = m.askForRow(ctx, h, slices.Concat(members[n+1:], members[:n]))
			h.Silent = h.Err != nil && !senders.has(h.Server)
		})
	}
	asking.Wait()
	for _, i := range members {
		asking.Go(func() { m.askWhatArrived(ctx, i) })
	}
	asking.Wait()
	return nil
}

func (m mesh) askForRow(ctx context.Context, h *MeshHost, others []int) error {
	for batch := range slices.Chunk(others, meshBatch) {
		req := meshRequest{MeshPings: m.MeshPings}
		for _, i := range batch {
			req.Peers = append(req.Peers, meshPeer{m.hosts[i].Server, m.hosts[i].Name})
		}
		links, err := m.ask(ctx, h, &req)
		if err != nil && ctx.Err() != nil {
			return errors.New("interrupted before it had reported")
		} else if err != nil {
			return err
		}
		for n, i := range batch {
			h.Links[i] = &links[n]
		}
	}
	return nil
}

// askWhatArrived asks a server whether the pings that it never answered had
// reached it. If they had, it is the way back that is blocked.
func (m mesh) askWhatArrived(ctx context.Context, to int) {
	var unanswered []int
	for from := range m.hosts {
		if l := m.hosts[from].Links[to]; l != nil && l.UnansweredPort != 0 && m.hosts[to].Err == nil {
			unanswered = append(unanswered, from)
		}
	}
	for batch := range slices.Chunk(unanswered, meshBatch) {
		req := meshRequest{MeshPings: m.MeshPings, Recall: true}
		for _, from := range batch {
			h := &m.hosts[from]
			req.Peers = append(req.Peers, meshPeer{Addr: netip.AddrPortFrom(h.Server.Addr(), h.Links[to].UnansweredPort)})
		}
		links, err := m.ask(ctx, &m.hosts[to], &req)
		if err != nil {
			return // The links are still known to be down, only not which way.
		}
		for n, from := range batch {
			m.hosts[from].Links[to].Arrived = links[n].Arrived
		}
	}
}

// ask returns a link for each peer of the request.
func (m mesh) ask(ctx context.Context, h *MeshHost, req *meshRequest) ([]MeshLink, error) {
	server, err := insertServer(m.ep, h.Server, h.Name)
	if err != nil {
		return nil, err
	}
	receive := func(ctx context.Context, tag uint64) (reply, error) {
		e, err := m.ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, Peer: server, Buf: make([]byte, maxMeshReply)})
		if err != nil {
			return reply{}, blame(err)
		}
		return parseReply(e.Buf)
	}
	_, err = m.ep.Do(ctx, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tagStart, Peer: server, Buf: encodeRequest(request{Mesh: req})})
	if err != nil {
		return nil, blame(err)
	}
	// Rxd notices a dead server, so this limit is only for a live one that never replies.
	patience := 2*req.Timeout + time.Second
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	started, err := receive(limited, tagStarted)
	if err != nil && limited.Err() != nil {
		err = peerErrorf("it %w for %v: is it rxdping serve?", errStalled, patience)
	}
	if err != nil {
		return nil, err
	}
	h.Version = started.Version
	ended, err := receive(ctx, tagEnded)
	if err == nil && len(ended.Links) != len(req.Peers) {
		err = peerErrorf("the server reported on %d of %d peers", len(ended.Links), len(req.Peers))
	}
	return ended.Links, err
}

// A senderSet is a link that notes which addresses have lately sent it anything.
// That tells a peer that is not there from one that refuses, or that cannot hear.
type senderSet struct {
	udpx.Link
	latest netip.AddrPort

	mu    sync.Mutex
	heard recent.Map[netip.AddrPort, bool]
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
