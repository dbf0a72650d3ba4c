package coll

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

const maxSize = 1 << 16

// Config describes one rank of a job.
type Config struct {
	Rank, Size int
	// Root is the "host:port" at which rank 0 listens. The others find each other through it.
	Root string
	// Job names the job. Rank 0 refuses a process that has another name.
	Job string
	// Endpoint may be zero. Its queues must be nil, and Join turns FailFast on. If its
	// Addr has a host name, the other ranks look that up, and expect it in a certificate.
	Endpoint rxd.Config
}

// Join returns the group of all the job's ranks, once they have all called it. They may
// start in any order. If ctx ends first, the error names the ranks that are missing.
func Join(ctx context.Context, cfg Config) (*Group, error) { return join(ctx, cfg, realClock) }

func join(ctx context.Context, cfg Config, c clock) (g *Group, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("coll: rank %d joining at %s: %w", cfg.Rank, cfg.Root, err)
		}
	}()
	n, err := openNode(cfg, c)
	if err != nil {
		return nil, err
	}
	meet := n.visit
	if cfg.Rank == 0 {
		meet = n.host
	}
	if g, err = meet(ctx, cfg); err != nil {
		n.close(grace)
		return nil, err
	}
	if err := g.Barrier(ctx); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func openNode(cfg Config, c clock) (*node, error) {
	e := cfg.Endpoint
	host, port, err := net.SplitHostPort(cfg.Root)
	switch {
	case cfg.Size < 1 || cfg.Size > maxSize:
		return nil, fmt.Errorf("Config.Size is %d, and must be from 1 to %d", cfg.Size, maxSize)
	case cfg.Rank < 0 || cfg.Rank >= cfg.Size:
		return nil, fmt.Errorf("Config.Rank must be from 0 to %d", cfg.Size-1)
	case err != nil || cfg.Size > 1 && (host == "" || port == "0" || port == ""):
		return nil, errors.New("Config.Root must have a host and a port")
	case e.TxCQ != nil || e.RxCQ != nil || e.ManualProgress || e.Wire != rxd.Native:
		return nil, errors.New("Config.Endpoint must not set TxCQ, RxCQ, ManualProgress or Wire")
	}
	// A job whose root is on loopback is on one host, and is kept from the network.
	// Any other name may mean different addresses to different hosts.
	if ip, _ := netip.ParseAddr(host); !ip.IsLoopback() && host != "localhost" {
		host = ""
	}
	if cfg.Rank != 0 {
		port = "0"
	}
	if own, ownPort, err := net.SplitHostPort(cmp.Or(e.Addr, net.JoinHostPort(host, port))); err == nil {
		if cfg.Rank == 0 && ownPort == "0" {
			ownPort = port
		}
		e.Addr = net.JoinHostPort(own, ownPort)
	}
	depth := 4096 + 4*cfg.Size // Join and Shrink have operations for every rank.
	e.TxDepth, e.RxDepth = max(e.TxDepth, depth), max(e.RxDepth, depth)
	e.PeerTimeout = cmp.Or(e.PeerTimeout, 10*time.Second)
	e.MaxMessage = 256 * maxSize // the longest roster
	e.FailFast = true
	ep, err := rxd.Open(e)
	if err != nil {
		return nil, err
	}
	return &node{ep: ep, clock: c, timeout: e.PeerTimeout, rank: cfg.Rank, peers: make([]av.Addr, cfg.Size), groups: make(map[uint64]*Group)}, nil
}

// A hello asks rank 0 for a place in the job.
type hello struct {
	Job        string
	Rank, Size int
	Host       string `json:",omitempty"` // the name by which others should reach the sender
	Leaving    bool   `json:",omitempty"` // it gives the place up, and asks who is missing
}

// A roster is rank 0's answer to a hello. It has either a token, or one of the reasons for none.
type roster struct {
	Token    string   `json:",omitempty"` // tells this run of the job from any other
	Addrs    []string `json:",omitempty"` // by rank
	Mismatch string   `json:",omitempty"`
	Missing  string   `json:",omitempty"`
}

const rosterTag = 1

// visit is Join for every rank but 0.
func (n *node) visit(ctx context.Context, cfg Config) (*Group, error) {
	root, err := n.ep.AV().Resolve(ctx, cfg.Root)
	if err != nil {
		return nil, err
	}
	n.peers[0] = root
	h := hello{Job: cfg.Job, Rank: cfg.Rank, Size: cfg.Size}
	host, _, _ := net.SplitHostPort(cfg.Endpoint.Addr)
	if _, err := netip.ParseAddr(host); err != nil {
		h.Host = host
	}
	answer, err := n.askRoot(ctx, root, h)
	if err != nil {
		return nil, err
	}
	r, err := parseRoster(answer, cfg.Size)
	if err != nil {
		return nil, errors.Join(err, ctx.Err())
	}
	rootAddr, _ := n.ep.AV().Lookup(root)
	for rank, addr := range r.Addrs {
		// A rank that reached rank 0 on loopback is on rank 0's host.
		if a, _ := netip.ParseAddrPort(addr); a.Addr().IsLoopback() && !rootAddr.Addr().IsLoopback() {
			r.Addrs[rank] = netip.AddrPortFrom(rootAddr.Addr(), a.Port()).String()
		}
	}
	n.listen()
	return n.adopt(ctx, r)
}

// adopt gives every rank but 0 a handle, and returns the job's group.
func (n *node) adopt(ctx context.Context, r roster) (_ *Group, err error) {
	ranks := []int{0}
	for rank := 1; rank < len(r.Addrs); rank++ {
		if n.peers[rank], err = n.ep.AV().Resolve(ctx, r.Addrs[rank]); err != nil {
			return nil, fmt.Errorf("rank %d: %w", rank, peerText(err.Error()))
		}
		ranks = append(ranks, rank)
	}
	g := n.newGroup(hash(r.Token))
	g.populate(ranks)
	return g, nil
}

// askRoot says hello until rank 0 has started, and returns its answer.
func (n *node) askRoot(ctx context.Context, root av.Addr, h hello) ([]byte, error) {
	for {
		heard := n.ep.Stats().Link.RxPackets
		answer := n.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc, Peer: root, Tag: rosterTag})
		sent := n.tell(root, expendable, control{Hello: &h})
		err := n.await(ctx, nil, answer.hasEnded)
		if err != nil && sent.ended && sent.Err == nil {
			h.Leaving = true
			n.tell(root, expendable, control{Hello: &h})
			n.linger(answer)
		}
		switch _, portClosed := errors.AsType[*udpx.ICMPError](answer.Err); {
		case answer.ended && answer.Err == nil:
			return answer.Buf, nil
		case err != nil:
			return nil, fmt.Errorf("rank 0 is missing: %w", err)
		case !portClosed && n.ep.Stats().Link.RxPackets > heard:
			return nil, answer.Err // It is there, and refuses our secret or certificate.
		}
	}
}

func parseRoster(b []byte, size int) (r roster, err error) {
	switch err := json.Unmarshal(b, &r); {
	case err != nil:
		return r, fmt.Errorf("the answer is not from a rank 0: %w", peerText(err.Error()))
	case r.Mismatch != "":
		return r, fmt.Errorf("%w: %w", ErrMismatch, peerText(r.Mismatch))
	case r.Missing != "":
		return r, peerText(r.Missing)
	case len(r.Addrs) != size:
		return r, fmt.Errorf("%w: rank 0 lists %d ranks, not %d", ErrMismatch, len(r.Addrs), size)
	}
	return r, nil
}

// A lobby is rank 0's record of who has joined. It stays to refuse latecomers.
type lobby struct {
	node    *node
	job     string
	seats   []*seat // by rank; nil where there is none
	missing int     // empty seats
	probes  int     // that are under way
	refused string  // the last mismatch
	full    bool
}

// A seat is one rank's place. As a completer, it frees the place if the rank dies.
type seat struct {
	lobby  *lobby
	rank   int
	peer   av.Addr
	from   netip.AddrPort
	host   string
	probes int
}

// host is Join for rank 0.
func (n *node) host(ctx context.Context, cfg Config) (*Group, error) {
	l := &lobby{node: n, job: cfg.Job, seats: make([]*seat, cfg.Size), missing: cfg.Size - 1}
	n.lobby = l
	n.listen()
	if err := n.await(ctx, nil, func() bool { return l.missing+l.probes == 0 }); err != nil {
		for _, s := range l.seats {
			if s != nil {
				l.answer(s.peer, encode(roster{Missing: "rank 0 gave up: " + l.absentees()}))
			}
		}
		return nil, fmt.Errorf("%s: %w", l.absentees(), err)
	}
	l.full = true
	n.ep.Cancel(watching)
	r := roster{Token: rand.Text(), Addrs: make([]string, cfg.Size)}
	for _, s := range l.seats[1:] {
		r.Addrs[s.rank] = net.JoinHostPort(cmp.Or(s.host, s.from.Addr().String()), strconv.Itoa(int(s.from.Port())))
	}
	g, err := n.adopt(ctx, r) // The handle of a stranger would end with its session.
	if err != nil {
		return nil, err
	}
	b := encode(r)
	for _, peer := range n.peers[1:] {
		l.answer(peer, b)
	}
	return g, nil
}

func (l *lobby) answer(to av.Addr, roster []byte) {
	l.node.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: to, Tag: rosterTag, Buf: roster, ID: essential})
}

func (l *lobby) handleHello(peer av.Addr, from netip.AddrPort, h hello) {
	var mismatch string
	switch {
	case h.Job != l.job:
		mismatch = fmt.Sprintf("it belongs to job %.64q, and rank 0 to another job", h.Job)
	case h.Size != len(l.seats):
		mismatch = fmt.Sprintf("it has size %d, and rank 0 has size %d", h.Size, len(l.seats))
	case h.Rank < 1 || h.Rank >= h.Size || len(h.Host) > 253:
		mismatch = "its rank or host name is out of range"
	case l.seats[h.Rank] == nil && !h.Leaving:
		s := &seat{lobby: l, rank: h.Rank, peer: peer, from: from, host: h.Host}
		l.seats[h.Rank] = s
		l.missing--
		// Nothing is sent with this tag, so the receive ends only with the session.
		_, _ = l.node.ep.Post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: peer, Tag: rosterTag, ID: watching, Context: s})
		if l.missing == 0 {
			l.probe()
		}
	case l.seats[h.Rank] == nil:
	case l.seats[h.Rank].peer != peer:
		mismatch = fmt.Sprintf("rank %d is repeated: it has already joined from %v", h.Rank, l.seats[h.Rank].from)
	case h.Leaving && !l.full:
		l.answer(peer, encode(roster{Missing: l.absentees()}))
		l.seats[h.Rank].free()
	}
	if mismatch != "" {
		l.refused = fmt.Sprintf(" (refused %v: %s)", from, mismatch)
		l.answer(peer, encode(roster{Mismatch: mismatch}))
	}
}

// probe sends every rank an empty message, so that one which has died unnoticed loses its
// seat rather than breaks the group.
func (l *lobby) probe() {
	for _, s := range l.seats[1:] {
		// It is refused only if the session has ended, and then so has the seat's receive.
		n, _ := l.node.ep.Post(rxd.Op{Kind: rxd.OpSend, Peer: s.peer, ID: expendable, Context: s})
		s.probes += n
		l.probes += n
	}
}

func (s *seat) complete(e *cq.Entry) {
	if e.Flags&rxd.Send != 0 {
		s.probes--
		s.lobby.probes--
	}
	if e.Err != nil {
		s.free()
	}
}

func (s *seat) free() {
	if l := s.lobby; !l.full && l.seats[s.rank] == s {
		l.seats[s.rank] = nil
		l.missing++
	}
}

// absentees lists the missing ranks, as in "missing ranks: 2, 5-7".
func (l *lobby) absentees() string {
	var runs []string
	for rank := 1; rank < len(l.seats); rank++ {
		first := rank
		for rank < len(l.seats) && (l.seats[rank] == nil || l.seats[rank].probes > 0) {
			rank++
		}
		if last := rank - 1; last > first {
			runs = append(runs, fmt.Sprint(first, "-", last))
		} else if last == first {
			runs = append(runs, strconv.Itoa(first))
		}
	}
	return "missing ranks: " + strings.Join(runs, ", ") + l.refused
}
