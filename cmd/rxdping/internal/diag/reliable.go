package diag

import (
	"cmp"
	"context"
	"errors"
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

// reliable is the transport over rxd.
type reliable struct {
	*loop
	cfg    ClientConfig
	peer   av.Addr
	server serverRecord
	paths  []rxd.PathStats
}

func dialReliable(cfg ClientConfig) (*reliable, error) {
	cfg.Endpoint.PeerTimeout = max(cfg.Timeout, minPeerTimeout)
	cfg.Endpoint.Accept = func(from netip.AddrPort) bool { return from == cfg.Server }
	l, err := openLoop(cfg.Endpoint)
	if err != nil {
		return nil, err
	}
	peer, err := insertServer(l.ep, cfg.Server, cfg.Name)
	if err != nil {
		l.close()
		return nil, err
	}
	return &reliable{loop: l, cfg: cfg, peer: peer}, nil
}

func (c *reliable) report() Report {
	if s, ok := c.ep.PeerStats(c.peer); ok {
		c.paths = s.Paths
	}
	stats := c.ep.Stats()
	r := c.server.report()
	r.Client, r.Link, r.Extra, r.Paths = countersOf(c.link, stats), c.ep.Info().Link, stats.Link.Extra, c.paths
	return r
}

func (c *reliable) pulse() pulse { return c.pulseOf(c.peer) }

func (c *reliable) close() {
	c.report() // this saves the paths, which end with the session
	c.loop.close()
}

// insertServer returns the handle of a server, whose certificate must have the name if there is one.
func insertServer(ep *rxd.Endpoint, server netip.AddrPort, name string) (av.Addr, error) {
	if name == "" || !server.IsValid() || server.Port() == 0 || server.Addr().IsUnspecified() {
		return ep.AV().Insert(server) // It says what is wrong with the address, if anything is.
	}
	return av.Addr((*addrtab.Table)(ep.AV()).InsertNamed(addrtab.Canonical(server), name)), nil
}

// A run is the client's side of a test over rxd.
type run struct {
	*party
	client   *reliable
	accessed cq.Counter // the server's operations on our region
	ended    *reply
	endedAt  time.Time
}

func (c *reliable) begin(ctx context.Context, t Test, d time.Duration) (exchange, error) {
	p, err := c.newParty(t, c.peer, false)
	if err != nil {
		return nil, err
	}
	r := &run{party: p, client: c}
	switch {
	case p.region == nil:
	case t.Op == Read:
		p.region.SetCounter(&r.accessed, rxd.RemoteRead)
	default:
		p.region.SetCounter(&r.accessed, rxd.RemoteWrite)
	}

	var started *reply
	// The receive waits for the send, so that a session that fails to open is always
	// reported by the send, whose error alone can say that nothing was sent.
	r.control(rxd.OpSend, tagStart, encodeRequest(request{Test: t, Key: p.key(), Duration: d}), func(*cq.Entry) {
		r.receiveReply(tagStarted, func(reply *reply) { started = reply })
	})
	if err := r.await(ctx, func() bool { return started != nil }); err != nil {
		p.close()
		if errors.Is(err, errStalled) {
			err = fmt.Errorf("%w: is it rxdping serve?", err)
		}
		return nil, err
	}
	c.server.version = started.Version
	// This receive names the server, so it also fails if the server dies.
	r.receiveReply(tagEnded, func(reply *reply) { r.ended, r.endedAt = reply, time.Now() })
	p.start(started.Key)
	return r, nil
}

func (r *run) receiveReply(tag uint64, then func(*reply)) {
	r.control(rxd.OpRecv, tag, make([]byte, maxControl), func(e *cq.Entry) {
		var reply reply
		reply, r.err = parseReply(e.Buf)
		if r.err == nil {
			then(&reply)
		}
	})
}

var errStalled = errors.New("has kept its session open without answering")

// await turns the loop until done reports true. Rxd notices a dead server, so
// this only gives up on a live one that moves no data.
func (r *run) await(ctx context.Context, done func() bool) error {
	const keepAlives = 16 << 10 // more bytes than an idle session moves in that time
	moved := func() uint64 {
		s := r.loop.ep.Stats()
		return s.BytesSent + s.BytesReceived
	}
	patience := 2*r.client.cfg.Timeout + time.Second
	for {
		before := moved()
		err := runFor(ctx, patience, r.turn, done)
		switch {
		case err != nil || done():
			return cmp.Or(r.err, err)
		case moved()-before < keepAlives:
			return peerErrorf("%v %w for %v", r.client.cfg.Server, errStalled, patience)
		}
	}
}

func (r *run) turn(ctx context.Context) error {
	if r.err != nil {
		return r.err
	}
	err := r.loop.turn(ctx)
	return cmp.Or(r.err, err)
}

// end waits for what is in flight, and for the server's counts.
func (r *run) end(ctx context.Context) error {
	r.stopIssuing()
	err := r.await(ctx, func() bool { return r.inFlight() == 0 })
	if err == nil {
		r.control(rxd.OpSend, tagEnd, encodeRequest(request{Sent: r.Issued}), nil)
		err = r.await(ctx, func() bool { return r.ended != nil && r.settled(r.ended.Tally.Issued) })
	}
	if r.ended != nil {
		r.client.server.addTest(r.ended.Counters)
	}
	return err
}

func (r *run) ready() bool { return len(r.idle) > 0 }

func (r *run) send(now time.Time) (uint64, error) {
	r.issue(now)
	r.flush(now)
	return r.Issued - 1, r.err
}

func (r *run) onReply(f func(seq uint64, intact bool)) { r.onComplete = f }

func (r *run) finished() bool {
	if r.Count == 0 {
		return false
	}
	p := r.progress()
	return (r.Mode == Reverse || r.Completed >= r.Count) && (r.Mode == Forward || p.in.Received >= r.Count)
}

func (r *run) progress() progress {
	p := progress{
		out:     Operations{Sent: r.Issued, Received: r.Completed, last: r.lastCompleted},
		in:      Operations{Sent: r.Received, Received: r.Received, last: r.lastReceived},
		corrupt: r.Corrupt,
	}
	if r.region != nil {
		n := r.accessed.Value()
		p.in = Operations{Sent: n, Received: n, last: time.Now()}
	}
	if r.ended != nil {
		theirs := r.ended.Tally
		if r.Mode == Reverse && r.Op != Read {
			p.rtt = r.ended.RTT
		}
		p.in.Sent, p.corrupt = theirs.Issued, p.corrupt+theirs.Corrupt
		if r.region != nil {
			p.in.Received, p.in.last = theirs.Completed, r.endedAt
		} else if r.Op.isMessage() {
			p.out.Received = theirs.Received
		}
	}
	return p
}
