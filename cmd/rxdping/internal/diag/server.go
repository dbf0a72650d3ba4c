package diag

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// DefaultMemory is what a server's tests may take together.
const DefaultMemory = 1 << 30

const (
	maxClients = 1024
	// maxReplies bounds the replies that wait for one client to receive them.
	maxReplies = 4
	// tidyEvery is how often stray messages are discarded and freed memory is collected.
	tidyEvery = 500 * time.Millisecond
	// idleGarbage is how much freed memory is worth a collection of its own.
	idleGarbage = 32 << 20
)

// ServerConfig describes a server.
type ServerConfig struct {
	Endpoint rxd.Config
	Memory   int64 // zero: DefaultMemory
	// MeshDriver opens the endpoints from which the server tests other servers.
	// Nil means sockets.
	MeshDriver udpx.Driver

	// These may be nil, and must not block. Only OnTest's calls come one at a time.
	OnTest    func(Served)     // a test has ended or was refused
	OnMesh    func(MeshServed) // other servers have been tested for a client
	OnRefusal func(Refusal)    // a client was refused a session or a mesh
}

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
	used    int64           // by tests
	garbage int64           // freed since the last collection
	err     error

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
func Listen(cfg ServerConfig) (*Server, error) {
	cfg.Memory = cmp.Or(cfg.Memory, DefaultMemory)
	if cfg.OnTest == nil {
		cfg.OnTest = func(Served) {}
	}
	if cfg.OnMesh == nil {
		cfg.OnMesh = func(MeshServed) {}
	}
	if cfg.OnRefusal == nil {
		cfg.OnRefusal = func(Refusal) {}
	}
	ep := cfg.Endpoint
	ep.MaxPeers, ep.MaxMessage = maxClients, maxControl
	if !demandsProof(ep) {
		ep.Driver = wrapper{ep.Driver, newResponder}
	}
	refusals := &refusalWatcher{report: cfg.OnRefusal}
	ep.Logger = slog.New(handshakeWatcher{slog.DiscardHandler, refusals})
	ep.Driver = wrapper{ep.Driver, func(l udpx.Link) udpx.Link {
		refusals.Link = l
		return refusals
	}}
	l, err := openLoop(ep)
	if err != nil {
		return nil, err
	}
	return &Server{loop: l, cfg: cfg, tests: make(map[av.Addr]*serving), replies: make(map[av.Addr]int)}, nil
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
		s.sweep(ctx, 0)
		s.sweep(ctx, rxd.Tagged)
		if s.garbage >= idleGarbage {
			s.collect()
		}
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
		p, err = s.admit(valid, e.Peer)
	}
	if err != nil {
		s.reply(e.Peer, tagStarted, reply{Error: "refused the test: " + err.Error()})
		s.cfg.OnTest(Served{Client: e.From, Test: valid, Err: err})
		return
	}

	t := &serving{party: p, client: e.From, sampledAt: time.Now(), before: s.counters(e.Peer)}
	// Receives from any peer are the fastest, but they can take a stranger's
	// message. That would upset the numbering of a verified stream. They are also
	// cancelled when a second test begins, which copies a large message.
	t.anySource = len(s.tests) == 0 && (!t.Verify || t.Mode == RoundTrip) && t.Size <= maxControl
	if len(s.tests) == 1 {
		for _, only := range s.tests {
			only.nameSource()
		}
	}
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
		t.nameSource() // the last receives, too, must fail if the client dies
	})
	s.reply(e.Peer, tagStarted, reply{Key: t.key(), Version: Version()})
	t.start(req.Key)
	s.touch(t.party)
}

// admit takes a test's memory out of the budget.
func (s *Server) admit(t Test, peer av.Addr) (*party, error) {
	need := t.memory(true)
	switch mib := func(n int64) float64 { return float64(n) / (1 << 20) }; {
	case need > s.cfg.Memory:
		return nil, fmt.Errorf("it needs %.1f MiB, and the server allows %.1f (its --max-memory)", mib(need), mib(s.cfg.Memory))
	case need > s.cfg.Memory-s.used:
		return nil, fmt.Errorf("it needs %.1f MiB, and other tests have left %.1f: try later", mib(need), mib(s.cfg.Memory-s.used))
	case need > s.cfg.Memory-s.used-s.garbage:
		s.collect()
	}
	p, err := s.newParty(t, peer, true)
	if err == nil {
		s.used += need
	}
	return p, err
}

// collect keeps the process near its budget. Left alone, the collector would
// let the heap grow to twice that, and an idle server would keep it all.
func (s *Server) collect() {
	debug.FreeOSMemory()
	s.garbage = 0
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
	s.used -= t.memory(true)
	s.garbage += t.memory(true)
	counters := Counters{Link: s.link}
	if now := s.counters(t.peer); now.Packets >= t.before.Packets { // else the session is gone
		counters = now.Since(t.before)
	}
	s.cfg.OnTest(Served{t.client, t.Test, t.Tally, counters, time.Since(t.startedAt), cmp.Or(err, verified(t.Corrupt))})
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
