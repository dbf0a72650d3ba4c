package diag

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A MeshRow is what one server found out about the others.
type MeshRow struct {
	Version string
	// Links has an element for each server. It is nil for the server itself, and
	// for those that it did not test.
	Links  []*MeshLink
	Err    error // why the server did not test them all
	Silent bool  // the error came before any packet from the server
}

// Mesh has each server ping every other one, and returns a row for each server.
// With certificates, each must prove its name if it has one. The error is about the
// local endpoint alone.
func Mesh(ctx context.Context, endpoint rxd.Config, servers []netip.AddrPort, names map[netip.AddrPort]string, o MeshPings) ([]MeshRow, error) {
	if endpoint.TLS == nil {
		names = nil
	}
	endpoint.PeerTimeout = max(o.Timeout, minPeerTimeout)
	endpoint.Accept = func(from netip.AddrPort) bool { return slices.Contains(servers, from) }
	senders := &senderSet{heard: make(map[netip.AddrPort]bool)}
	for _, server := range servers {
		senders.heard[server] = false
	}
	endpoint.Driver = wrapper{endpoint.Driver, func(l udpx.Link) udpx.Link {
		senders.Link = l
		return senders
	}}
	l, err := openLoop(endpoint)
	if err != nil {
		return nil, err
	}
	rows := make([]MeshRow, len(servers))
	var asking sync.WaitGroup
	for i := range servers {
		asking.Go(func() { rows[i] = askForRow(ctx, l.ep, servers, names, i, o) })
	}
	asking.Wait()
	l.close()
	for i, server := range servers {
		rows[i].Silent = rows[i].Err != nil && !senders.heard[server]
	}
	return rows, nil
}

// A senderSet is a link that notes which of some addresses have sent it anything.
// That tells a server that refused a session from one that is not there.
type senderSet struct {
	udpx.Link
	heard map[netip.AddrPort]bool
}

func (s *senderSet) Unwrap() udpx.Link { return s.Link }

func (s *senderSet) Recv(pkts []udpx.Packet) (int, error) {
	n, err := s.Link.Recv(pkts)
	for _, p := range pkts[:n] {
		if _, listed := s.heard[p.Route.Peer]; listed {
			s.heard[p.Route.Peer] = true
		}
	}
	return n, err
}

func askForRow(ctx context.Context, ep *rxd.Endpoint, servers []netip.AddrPort, names map[netip.AddrPort]string, self int, o MeshPings) MeshRow {
	row := MeshRow{Links: make([]*MeshLink, len(servers))}
	server, err := insertServer(ep, servers[self], names[servers[self]])
	if err != nil {
		row.Err = err
		return row
	}
	// Each server starts with the one after itself, so that all are pinged equally at any time.
	var others []int
	for i := 1; i < len(servers); i++ {
		others = append(others, (self+i)%len(servers))
	}
	batchSize := meshBatch
	if len(names) > 0 {
		batchSize = meshNamedBatch
	}
	for batch := range slices.Chunk(others, batchSize) {
		req := meshRequest{MeshPings: o, Names: make(map[netip.AddrPort]string)}
		for _, i := range batch {
			req.Peers = append(req.Peers, servers[i])
			if name, ok := names[servers[i]]; ok {
				req.Names[servers[i]] = name
			}
		}
		var links []MeshLink
		row.Version, links, row.Err = askForLinks(ctx, ep, server, &req)
		if row.Err != nil && ctx.Err() != nil {
			row.Err = errors.New("interrupted before it had reported")
		}
		if row.Err != nil {
			return row
		}
		for n, i := range batch {
			row.Links[i] = &links[n]
		}
	}
	return row
}

func askForLinks(ctx context.Context, ep *rxd.Endpoint, server av.Addr, req *meshRequest) (version string, links []MeshLink, err error) {
	receive := func(ctx context.Context, tag uint64) (reply, error) {
		e, err := ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, Peer: server, Buf: make([]byte, maxMeshReply)})
		if err != nil {
			return reply{}, blame(err)
		}
		return parseReply(e.Buf)
	}
	_, err = ep.Do(ctx, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tagStart, Peer: server, Buf: encodeRequest(request{Mesh: req})})
	if err != nil {
		return "", nil, blame(err)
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
		return "", nil, err
	}
	ended, err := receive(ctx, tagEnded)
	if err == nil && len(ended.Links) != len(req.Peers) {
		err = peerErrorf("the server reported on %d of %d peers", len(ended.Links), len(req.Peers))
	}
	return started.Version, ended.Links, err
}
