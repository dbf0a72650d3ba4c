package diag

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/rxd"
)

// minPeerTimeout keeps a short wait for each reply from ending the session
// whenever the server's machine hiccups.
const minPeerTimeout = 200 * time.Millisecond

// patienceFor returns how long a live server may keep a client waiting. It is
// longer than rxd takes to notice a dead one.
func patienceFor(timeout time.Duration) time.Duration { return 2*timeout + time.Second }

func stalled(server Target, patience time.Duration) error {
	return PeerErrorf("%v has kept its session open without answering for %v", server.Addr, patience)
}

// insert returns the handle of a server, whose address has been checked.
func (t Target) insert(peers *av.Vector) av.Addr {
	return av.Addr((*addrtab.Table)(peers).InsertNamed(addrtab.Canonical(t.Addr), t.Name))
}

// ask sends a start to a server, and waits for its started.
func (l *loop) ask(ctx context.Context, server Target, peer av.Addr, req request, timeout time.Duration) (started *reply, err error) {
	limited, cancel := context.WithTimeout(ctx, patienceFor(timeout))
	defer cancel()
	// The receive waits for the send, so that a session that fails to open is always
	// reported by the send, whose error alone can say that nothing was sent.
	_, err = l.ep.Do(limited, control(rxd.OpSend, tagStart, peer, encodeRequest(req)))
	if err == nil {
		started, err = l.awaitReply(limited, peer, tagStarted)
	}
	if err != nil && limited.Err() != nil {
		return started, cmp.Or(ctx.Err(), fmt.Errorf("%w: is it rxdping serve?", stalled(server, patienceFor(timeout))))
	}
	return started, blame(err)
}

func (l *loop) awaitReply(ctx context.Context, peer av.Addr, tag uint64) (*reply, error) {
	e, err := l.ep.Do(ctx, control(rxd.OpRecv, tag, peer, make([]byte, maxReply)))
	if err != nil {
		return nil, blame(err)
	}
	return parseReply(e.Buf)
}

// reliable is the transport over rxd.
type reliable struct {
	cfg     ClientConfig
	loop    *loop
	server  av.Addr
	version string // the server's
	paths   []rxd.PathStats

	// These belong to the latest test.
	*party
	accessed *cq.Counter // the server's operations on our region
	stopping bool        // the end is to be sent once nothing is in flight
	result   *reply
	resultAt time.Time
}

func dialReliable(cfg ClientConfig) (transport, error) {
	cfg.Endpoint.PeerTimeout = max(cfg.Timeout, minPeerTimeout)
	cfg.Endpoint.Accept = func(from netip.AddrPort) bool { return from == cfg.Server.Addr }
	l, err := openLoop(cfg.Endpoint)
	if err != nil {
		return nil, err
	}
	return &reliable{cfg: cfg, loop: l, server: cfg.Server.insert(l.ep.AV())}, nil
}

func (r *reliable) report() Report {
	if s, ok := r.loop.ep.PeerStats(r.server); ok {
		r.paths = s.Paths
	}
	report := r.loop.Report()
	report.Paths, report.ServerVersion = r.paths, r.version
	return report
}

func (r *reliable) pulse() pulse { return r.loop.pulseOf(r.server) }

func (r *reliable) abandon() {
	if r.party != nil {
		r.party.close()
	}
}

func (r *reliable) close() {
	r.abandon()
	r.report() // this saves the paths, which end with the session
	r.loop.close()
}

func (r *reliable) begin(ctx context.Context, t Test, onReply replyFunc) (err error) {
	r.abandon()
	r.stopping, r.result = false, nil
	r.party, err = r.loop.newParty(t, r.server, false)
	if err != nil {
		return err
	}
	r.onComplete, r.onTurn, r.accessed = onReply, r.sendEnd, new(cq.Counter)
	switch {
	case r.region == nil:
	case t.Op == Read:
		r.region.SetCounter(r.accessed, rxd.RemoteRead)
	default:
		r.region.SetCounter(r.accessed, rxd.RemoteWrite)
	}
	started, err := r.loop.ask(ctx, r.cfg.Server, r.server, request{Test: t, Key: r.key}, r.cfg.Timeout)
	if err != nil {
		return err
	}
	r.version = started.Version
	// This receive names the server, so it also fails if the server dies.
	r.control(rxd.OpRecv, tagEnded, make([]byte, maxReply), func(e *cq.Entry) {
		r.result, r.err = parseReply(e.Buf)
		r.resultAt = time.Now()
	})
	r.start(started.Key)
	return nil
}

func (r *reliable) turn(ctx context.Context) error {
	if r.err != nil {
		return r.err
	}
	err := r.loop.turn(ctx)
	return cmp.Or(r.err, err)
}

func (r *reliable) stop() {
	r.stopIssuing()
	r.stopping = true
	r.sendEnd()
}

func (r *reliable) sendEnd() {
	if r.stopping && r.inFlight() == 0 {
		r.stopping = false
		r.control(rxd.OpSend, tagEnd, encodeRequest(request{Sent: r.Issued}), nil)
	}
}

func (r *reliable) ended() *Counters {
	if r.result == nil || !r.settled(r.result.Tally.Issued) {
		return nil
	}
	return &r.result.Counters
}

func (r *reliable) ready() bool { return len(r.idle) > 0 }

func (r *reliable) send(now time.Time) (uint64, error) {
	r.issue(now)
	r.flush(now)
	return r.Issued - 1, r.err
}

func (r *reliable) finished() bool {
	return r.Count > 0 && (r.Mode == Reverse || r.Completed >= r.Count) && (r.Mode == Forward || r.progress().in.Received >= r.Count)
}

func (r *reliable) progress() progress {
	p := progress{
		out: Counts{r.Issued, r.Completed, r.Corrupt}, outAt: r.lastCompleted,
		in: Counts{Sent: r.Received, Received: r.Received}, inAt: r.lastReceived,
	}
	if r.region != nil {
		n := r.accessed.Value()
		p.in, p.inAt = Counts{Sent: n, Received: n}, time.Now()
	}
	if r.result != nil {
		theirs := r.result.Tally
		p.rtt, p.in.Sent, p.in.Corrupt = r.result.RTT, theirs.Issued, theirs.Corrupt
		if r.region != nil {
			p.in.Received, p.inAt = theirs.Completed, r.resultAt
		} else if r.Op.isMessage() {
			p.out.Received = theirs.Received
		}
	}
	return p
}
