package diag

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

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
	// Log is told each Served, MeshServed and Refusal. It must not block, and only
	// the calls for a Served come one at a time.
	Log func(event any)
}

// Served describes a test that is over, or was refused.
type Served struct {
	Client  netip.AddrPort `json:"peer"`
	Mode    Mode           `json:"mode,omitempty"` // empty if the request was not valid
	Op      Op             `json:"op,omitempty"`
	Size    int            `json:"size"`
	Seconds Seconds        `json:"seconds"`
	Counts                 // of the operations that the server issued, and the messages that it got
	Trouble
	Error string `json:"error,omitempty"`
}

// A Server runs the tests that clients ask for, many at once. Unless it has a
// secret or a certificate, it answers datagram clients too.
type Server struct {
	*loop
	cfg     ServerConfig
	tests   map[av.Addr]*serving
	replies map[av.Addr]int // sent and not yet complete
	err     error

	senders  senderSet
	meshJobs errgroup.Group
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

// Listen opens a server, which answers once Serve is called.
func Listen(cfg ServerConfig) (_ *Server, err error) {
	cfg.Memory, cfg.MaxTime = cmp.Or(cfg.Memory, DefaultMemory), cmp.Or(cfg.MaxTime, DefaultMaxTime)
	s := &Server{cfg: cfg, tests: make(map[av.Addr]*serving), replies: make(map[av.Addr]int)}
	s.meshJobs.SetLimit(maxMeshJobs)
	ep, sessions := cfg.Endpoint, &sessionCounts{open: make(map[netip.Addr]int)}
	ep.MaxPeers, ep.MaxMessage = maxClients, maxRequest
	ep.Accept, ep.OnPeer = sessions.hasRoom, sessions.count
	if demandsProof(ep) {
		ep.Driver = Wrapper{ep.Driver, s.senders.watch}
	} else {
		ep.Driver = Wrapper{ep.Driver, newResponder}
	}
	refusals := &refusalWatcher{Handler: slog.DiscardHandler, report: cfg.Log}
	ep.Logger, ep.Driver = slog.New(refusals), filtered(ep.Driver, refusals.sent)
	s.loop, err = openLoop(ep)
	return s, err
}

// Endpoint returns the server's, for its statistics.
func (s *Server) Endpoint() *rxd.Endpoint { return s.ep }

// Serve answers clients until ctx ends or the link fails, and closes the server.
func (s *Server) Serve(ctx context.Context) error {
	defer s.close()
	defer func() { _ = s.meshJobs.Wait() }() // A job fails only if its client has gone.
	ctx, stopMeshes := context.WithCancel(ctx)
	defer stopMeshes()
	const listeners = 16
	for range listeners {
		s.listen(ctx, make([]byte, maxRequest))
	}
	for ctx.Err() == nil && s.err == nil {
		if err := runFor(ctx, tidyEvery, s.turn, func() bool { return s.err != nil }); ctx.Err() == nil {
			s.err = cmp.Or(s.err, err)
		}
		s.endOverdue()
		s.sweep(ctx, av.Any)
	}
	for _, t := range s.tests {
		s.finish(t, errors.New("the server was stopped"))
	}
	return s.err
}

// listen receives the next start from anyone.
func (s *Server) listen(ctx context.Context, buf []byte) {
	op := control(rxd.OpRecv, tagStart, av.Any, buf)
	op.Context = handler(func(e *cq.Entry) {
		if e.Err == nil || errors.Is(e.Err, rxd.ErrTruncated) {
			s.start(ctx, e)
		}
		s.listen(ctx, buf)
	})
	_, err := s.ep.Post(op)
	s.err = cmp.Or(s.err, err)
}

func (s *Server) start(ctx context.Context, e *cq.Entry) {
	if old := s.tests[e.Peer]; old != nil {
		s.release(old, errors.New("the client began another test"))
	}
	s.sweep(ctx, e.Peer) // The new test would take the last one's messages for its own.
	req, err := parseRequest(tagStart, e.Buf)
	if e.Err != nil {
		err = fmt.Errorf("a request of %d bytes is over the limit of %d", e.Len, maxRequest)
	}
	switch {
	case err != nil:
		req.Test = Test{}
	case req.Mesh != nil:
		s.startMesh(ctx, e.Peer, e.From, req.Mesh)
		return
	default:
		err = s.startTest(e.Peer, e.From, req)
	}
	if t := req.Test; err != nil {
		s.reply(e.Peer, tagStarted, reply{Error: "refused the test: " + err.Error()})
		s.cfg.Log(Served{Client: e.From, Mode: t.Mode, Op: t.Op, Size: t.Size, Trouble: Report{}.Total(), Error: ErrorText(err)})
	}
}

func (s *Server) startTest(peer av.Addr, from netip.AddrPort, req request) error {
	if err := s.admit(req.Test, from.Addr()); err != nil {
		return err
	}
	p, err := s.newParty(req.Test, peer, true)
	if err != nil {
		return err
	}
	t := &serving{party: p, client: from, sampledAt: time.Now(), before: s.counters(peer)}
	s.tests[peer] = t
	t.onTurn = func() {
		if t.lastCompleted.Sub(t.sampledAt) >= sampleEvery { // Only its own operations show the server a round trip.
			t.rtt.add(s.pulseOf(peer))
			t.sampledAt = t.lastCompleted
		}
		if t.Duration > 0 && t.lastCompleted.Sub(t.startedAt) >= t.Duration {
			t.stopIssuing()
		}
		if t.err != nil || t.end != nil && t.settled(t.end.Sent) {
			s.finish(t, t.err)
		}
	}
	// This receive names the client, so it also fails if the client dies.
	t.control(rxd.OpRecv, tagEnd, make([]byte, maxRequest), func(e *cq.Entry) {
		end, err := parseRequest(tagEnd, e.Buf)
		t.end, t.err = &end, err
		t.stopIssuing()
	})
	s.reply(peer, tagStarted, reply{Key: t.key, Version: Version()})
	t.start(req.Key)
	return nil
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
	counters := now.plus(-1, &t.before)
	s.cfg.Log(Served{
		t.client, t.Mode, t.Op, t.Size, InSeconds(time.Since(t.startedAt)),
		Counts{t.Issued, t.Received, t.Corrupt}, counters.Trouble, ErrorText(cmp.Or(err, verified(t.Corrupt))),
	})
	return counters
}

// counters returns one session's traffic. Drops cannot be told apart by client.
func (s *Server) counters(peer av.Addr) Counters {
	stats := s.ep.Stats()
	session, _ := s.ep.PeerStats(peer)
	stats.Traffic, stats.Limited = session.Traffic, session.Limited
	return s.countersOf(stats)
}

// reply sends r, unless the client has gone or takes no replies.
func (s *Server) reply(to av.Addr, tag uint64, r reply) {
	if s.replies[to] == maxReplies {
		return
	}
	op := control(rxd.OpSend, tag, to, encode(r))
	op.Context = handler(func(*cq.Entry) {
		s.replies[to]--
		if s.replies[to] == 0 {
			delete(s.replies, to)
		}
	})
	if _, err := s.ep.Post(op); err == nil {
		s.replies[to]++
	}
}

// sweep discards waiting messages, tagged or not, that no test will receive.
// They would hold their share of the endpoint for good, even after their sender
// had gone. It stops at one that is wanted, which will soon be out of the way.
func (s *Server) sweep(ctx context.Context, from av.Addr) {
	const most = 1 << 14 // so that a flood of them cannot keep the loop from turning
	for _, peek := range []rxd.Op{
		{Kind: rxd.OpRecv, Peer: from, Flags: rxd.Peek},
		{Kind: rxd.OpRecv, Peer: from, Flags: rxd.Peek | rxd.Tagged, Ignore: ^uint64(0)},
	} {
		discard := peek
		discard.Flags |= rxd.Discard
		for range most {
			if e, err := s.ep.Do(ctx, peek); err != nil || s.wants(&e) {
				break
			}
			_, _ = s.ep.Do(ctx, discard) // The next look shows whether it has gone.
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

// The defaults of a server's limits.
const (
	DefaultMemory  = 1 << 30
	DefaultMaxTime = time.Hour
)

// These keep one client from taking the whole server.
const (
	maxClients = 1024
	// maxClientsOfHost has room for two runs of the most flows.
	maxClientsOfHost = maxClients / 4
	// drainTime lets a stream of the longest duration finish what is in flight.
	drainTime = 2 * maxBacklog
)

// sessionCounts has the number of open sessions of each host.
type sessionCounts struct {
	mu   sync.Mutex
	open map[netip.Addr]int
}

func (c *sessionCounts) hasRoom(from netip.AddrPort) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.open[from.Addr()] < maxClientsOfHost
}

func (c *sessionCounts) count(e rxd.PeerEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	host := e.Addr.Addr()
	switch {
	case e.Err == nil:
		c.open[host]++
	case c.open[host] > 1:
		c.open[host]--
	default:
		delete(c.open, host)
	}
}

// admit refuses a test that is too long or too large. The tests of one host may
// take half of the memory that other hosts leave, so some is left for the next.
func (s *Server) admit(test Test, host netip.Addr) error {
	var own, others int64
	for _, t := range s.tests {
		if t.client.Addr() == host {
			own += t.memory(true)
		} else {
			others += t.memory(true)
		}
	}
	need, left := test.memory(true), (s.cfg.Memory-others)/2-own
	switch mib := func(n int64) float64 { return float64(max(n, 0)) / (1 << 20) }; {
	case test.Duration > s.cfg.MaxTime:
		return fmt.Errorf("it would run for %v, and the server allows %v (its --max-time)", test.Duration, s.cfg.MaxTime)
	case need > s.cfg.Memory/2:
		return fmt.Errorf("it needs %.1f MiB, and the server allows a host %.1f (half its --max-memory)", mib(need), mib(s.cfg.Memory/2))
	case need > left:
		return fmt.Errorf("it needs %.1f MiB, and other tests have left this host %.1f: try later", mib(need), mib(left))
	}
	return nil
}

func (s *Server) endOverdue() {
	for _, t := range s.tests {
		if time.Since(t.startedAt) > s.cfg.MaxTime+drainTime {
			s.finish(t, fmt.Errorf("it has run for %v, which is all that the server allows (its --max-time)", s.cfg.MaxTime))
		}
	}
}
