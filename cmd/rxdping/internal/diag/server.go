package diag

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// maxReplies bounds the replies that wait for one client to receive them.
	maxReplies = 4
	// tidyEvery is how often stray messages are discarded and overdue tests are ended.
	tidyEvery = 500 * time.Millisecond
)

// ServerConfig describes a server.
type ServerConfig struct {
	Endpoint rxd.Config
	Memory   int64         // for all tests together; zero: DefaultMemory
	MaxTime  time.Duration // for one test; zero: DefaultMaxTime
	// MeshDriver opens the endpoints from which the server tests other servers.
	// Nil means sockets.
	MeshDriver udpx.Driver
	Log        Log // may be nil
}

// A Log is told what a server does. Its methods must not block, and only the calls
// of Test come one at a time.
type Log interface {
	Test(Served)                           // a test has ended or was refused
	Mesh(client netip.AddrPort, peers int) // other servers have been tested for a client
	Refusal(Refusal)                       // a client was refused a session or a mesh
}

type noLog struct{}

func (noLog) Test(Served)              {}
func (noLog) Mesh(netip.AddrPort, int) {}
func (noLog) Refusal(Refusal)          {}

// Served describes a test that is over.
type Served struct {
	Client netip.AddrPort
	Test   Test // zero if the request was not valid
	Tally
	Counters Counters
	Elapsed  time.Duration
	Err      error
}

// A Server runs the tests that clients ask for, many at once. Unless it has a
// secret or a certificate, it answers datagram clients too.
type Server struct {
	*loop
	cfg     ServerConfig
	tests   map[av.Addr]*serving
	replies map[av.Addr]int // sent and not yet complete
	err     error

	senders   senderSet
	meshJobs  sync.WaitGroup
	meshCount atomic.Int32 // how many of them are running
}

// A serving is the server's side of a test.
type serving struct {
	*party
	client netip.AddrPort
	before Counters
	end    *request // once it has come

	rtt       rttSamples
	sampledAt time.Time
}

// sampleRTT notes the round trip now and then, while the server issues operations.
func (t *serving) sampleRTT() {
	if t.lastCompleted.Sub(t.sampledAt) >= sampleEvery {
		t.rtt.add(t.loop.pulseOf(t.peer))
		t.sampledAt = t.lastCompleted
	}
}

// Listen opens a server, which answers once Serve is called.
func Listen(cfg ServerConfig) (_ *Server, err error) {
	cfg.Memory, cfg.MaxTime = cmp.Or(cfg.Memory, DefaultMemory), cmp.Or(cfg.MaxTime, DefaultMaxTime)
	cfg.Log = cmp.Or[Log](cfg.Log, noLog{})
	s := &Server{cfg: cfg, tests: make(map[av.Addr]*serving), replies: make(map[av.Addr]int)}
	ep, sessions := cfg.Endpoint, &sessionCounts{open: make(map[netip.Addr]int)}
	ep.MaxPeers, ep.MaxMessage = maxClients, maxControl
	ep.Accept, ep.OnPeer = sessions.hasRoom, sessions.count
	if demandsProof(ep) {
		ep.Driver = wrapper{ep.Driver, s.senders.watch}
	} else {
		ep.Driver = wrapper{ep.Driver, newResponder}
	}
	refusals := &refusalWatcher{report: cfg.Log.Refusal}
	ep.Logger = slog.New(handshakeWatcher{slog.DiscardHandler, refusals})
	ep.Driver = wrapper{ep.Driver, func(l udpx.Link) udpx.Link {
		refusals.Link = l
		return refusals
	}}
	s.loop, err = openLoop(ep)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Endpoint returns the server's, for its statistics.
func (s *Server) Endpoint() *rxd.Endpoint { return s.ep }

// Link describes the server's link, and has its address.
func (s *Server) Link() udpx.LinkInfo { return s.ep.Info().Link }

// Report returns the server's own totals, as the Client of the result.
func (s *Server) Report() Report {
	stats := s.ep.Stats()
	return Report{Client: countersOf(s.link, stats), Link: s.Link(), Extra: stats.Link.Extra}
}

// Serve answers clients until ctx ends or the link fails, and closes the server.
func (s *Server) Serve(ctx context.Context) error {
	defer s.close()
	defer s.meshJobs.Wait()
	ctx, stopMeshes := context.WithCancel(ctx)
	defer stopMeshes()
	const listeners = 16
	for range listeners {
		s.listen(ctx, make([]byte, maxControl))
	}
	for ctx.Err() == nil && s.err == nil {
		if err := runFor(ctx, tidyEvery, s.turn, func() bool { return s.err != nil }); ctx.Err() == nil {
			s.err = cmp.Or(s.err, err)
		}
		s.endOverdue()
		s.sweep(ctx, 0)
		s.sweep(ctx, rxd.Tagged)
	}
	for _, t := range s.tests {
		s.finish(t, errors.New("the server was stopped"))
	}
	return s.err
}

// listen receives the next start from anyone.
func (s *Server) listen(ctx context.Context, buf []byte) {
	_, err := s.ep.Post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tagStart, Buf: buf, Context: handler(func(e *cq.Entry) {
		if e.Err == nil || errors.Is(e.Err, rxd.ErrTruncated) {
			s.start(ctx, e)
		}
		s.listen(ctx, buf)
	})})
	s.err = cmp.Or(s.err, err)
}

func (s *Server) start(ctx context.Context, e *cq.Entry) {
	if old := s.tests[e.Peer]; old != nil {
		s.release(old, errors.New("the client began another test"))
	}
	req, err := parseRequest(tagStart, e.Buf)
	if e.Err != nil {
		err = fmt.Errorf("a request of %d bytes is over the limit of %d", e.Len, maxControl)
	}
	if err == nil && req.Mesh != nil {
		s.startMesh(ctx, e.Peer, e.From, req.Mesh)
		return
	}
	var valid Test
	var p *party
	if err == nil {
		valid = req.Test
		err = s.admit(req, e.From.Addr())
	}
	if err == nil {
		p, err = s.newParty(valid, e.Peer, true)
	}
	if err != nil {
		s.reply(e.Peer, tagStarted, reply{Error: "refused the test: " + err.Error()})
		s.cfg.Log.Test(Served{Client: e.From, Test: valid, Err: err})
		return
	}

	t := &serving{party: p, client: e.From, sampledAt: time.Now(), before: s.counters(e.Peer)}
	s.tests[e.Peer] = t
	t.onTurn = func() {
		t.sampleRTT()
		if req.Duration > 0 && t.lastCompleted.Sub(t.startedAt) >= req.Duration {
			t.stopIssuing()
		}
		if t.err != nil || t.end != nil && t.settled(t.end.Sent) {
			s.finish(t, t.err)
		}
	}
	// This receive names the client, so it also fails if the client dies.
	t.control(rxd.OpRecv, tagEnd, make([]byte, maxControl), func(e *cq.Entry) {
		end, err := parseRequest(tagEnd, e.Buf)
		t.end, t.err = &end, err
		t.stopIssuing()
	})
	s.reply(e.Peer, tagStarted, reply{Key: t.key(), Version: Version()})
	t.start(req.Key)
	s.touch(t.party)
}

// finish ends a test and tells its client.
func (s *Server) finish(t *serving, err error) {
	r := reply{Tally: t.Tally, RTT: t.rtt, Counters: s.release(t, err)}
	if err != nil {
		r = reply{Error: "gave the test up: " + err.Error()}
	}
	s.reply(t.peer, tagEnded, r)
}

func (s *Server) release(t *serving, err error) Counters {
	t.close()
	delete(s.tests, t.peer)
	now := s.counters(t.peer)
	if now.Packets < t.before.Packets { // The session is gone, and its counts with it.
		now = t.before
	}
	counters := now.Since(t.before)
	s.cfg.Log.Test(Served{t.client, t.Test, t.Tally, counters, time.Since(t.startedAt), cmp.Or(err, verified(t.Corrupt))})
	return counters
}

// counters returns one session's traffic. Drops cannot be told apart by client.
func (s *Server) counters(peer av.Addr) Counters {
	stats := s.ep.Stats()
	session, _ := s.ep.PeerStats(peer)
	stats.Traffic, stats.Limited = session.Traffic, session.Limited
	return countersOf(s.link, stats)
}

// reply sends r, unless the client has gone or takes no replies.
func (s *Server) reply(to av.Addr, tag uint64, r reply) {
	if s.replies[to] == maxReplies {
		return
	}
	n, _ := s.ep.Post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tag, Peer: to, Buf: encode(r), Context: handler(func(*cq.Entry) {
		s.replies[to]--
		if s.replies[to] == 0 {
			delete(s.replies, to)
		}
	})})
	if n == 1 {
		s.replies[to]++
	}
}

// sweep discards waiting messages, tagged or not, that no test will receive.
// They would hold their share of the endpoint for good, even after their sender
// had gone. It stops at one that is wanted, which will soon be out of the way.
func (s *Server) sweep(ctx context.Context, tagged rxd.Flags) {
	const most = 1 << 14 // so that a flood of them cannot keep the loop from turning
	op := rxd.Op{Kind: rxd.OpRecv, Flags: tagged | rxd.Peek}
	if tagged != 0 {
		op.Ignore = ^uint64(0)
	}
	discard := op
	discard.Flags |= rxd.Discard
	for range most {
		e, err := s.ep.Do(ctx, op)
		if err != nil || s.wants(&e) {
			return
		}
		if _, err := s.ep.Do(ctx, discard); err != nil {
			return
		}
	}
}

func (s *Server) wants(e *cq.Entry) bool {
	t := s.tests[e.Peer]
	receives := t != nil && t.inbound != nil
	if e.Flags&rxd.Tagged == 0 {
		return receives && t.Op == Send
	}
	return e.Tag == tagStart || e.Tag == tagData && receives && t.Op == Tagged
}
