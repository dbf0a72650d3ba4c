package diag

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// queryEvery is how soon a query is repeated that has had no answer.
	queryEvery = 20 * time.Millisecond
	// datagramBatch is the most datagrams in one post, and the receives posted.
	datagramBatch = 64
)

// unreliable is the transport over bare datagrams.
type unreliable struct {
	cfg     ClientConfig
	ep      *udpx.Endpoint
	peer    av.Addr
	pattern datagramPattern
	test    uint16
	server  *Counters
	entries [4 * datagramBatch]cq.Entry
	inboxes [datagramBatch][]byte
	repost  []udpx.Msg
}

func dialDatagram(cfg ClientConfig) (*unreliable, error) {
	ep, err := udpx.Open(udpx.Config{Addr: cfg.Endpoint.Addr, Driver: cfg.Endpoint.Driver})
	if err != nil {
		return nil, err
	}
	c := &unreliable{cfg: cfg, ep: ep, pattern: newDatagramPattern(), test: uint16(rand.Uint32())}
	if c.peer, err = ep.AV().Insert(cfg.Server); err != nil {
		c.close()
		return nil, err
	}
	for i := range c.inboxes {
		c.inboxes[i] = make([]byte, MaxDatagram)
		c.repost = append(c.repost, udpx.Msg{Buf: c.inboxes[i], ID: uint64(i)})
	}
	return c, nil
}

func (c *unreliable) close() { _ = c.ep.Close() } // nothing is left to send

func (c *unreliable) report() Report {
	s, link := c.ep.Stats(), c.ep.Info()
	own := Counters{Link: link.Name, Packets: s.Sent + s.Received, SocketDrops: s.Link.RxDropped}
	if s.SendErrors > 0 {
		own.Drops = map[string]uint64{"send_failed": s.SendErrors}
	}
	return Report{Client: own, Server: c.server, Link: link, Extra: s.Link.Extra}
}

// A datagramRun is the client's side of a datagram test. A stream has a window
// too: queries go among the data, and each answer says that what was sent before
// has left the network. So it runs at the path's rate, and floods nobody.
type datagramRun struct {
	Test
	*unreliable
	sent, passed uint64 // datagrams, and those no longer on their way
	queried      uint64 // the value of sent in the last query
	streaming    bool
	sendErr      error

	first, status    status
	answered         bool
	heardAt, askedAt time.Time
	grewAt           time.Time // when status.received last did
	reply            func(seq uint64, intact bool)
	outbox           []byte
	batch            []udpx.Msg
	queryDue         context.Context
	stopTimer        context.CancelFunc
}

func (c *unreliable) probe(ctx context.Context, t Test) (prober, error) { return c.begin(ctx, t) }

func (c *unreliable) stream(ctx context.Context, t Test, _ time.Duration) (streamer, error) {
	return c.begin(ctx, t)
}

func (c *unreliable) begin(ctx context.Context, t Test) (*datagramRun, error) {
	switch most := min(MaxDatagram, c.ep.Info().MaxDatagram); {
	case t.Op != Send || t.Mode != RoundTrip && t.Mode != Forward:
		return nil, errors.New("datagrams can only be sent, and only by the client")
	case t.Size < MinDatagram || t.Size > most:
		return nil, fmt.Errorf("a datagram on this link has %d to %d bytes, not %d", MinDatagram, most, t.Size)
	}
	c.test++
	r := &datagramRun{Test: t, unreliable: c, outbox: make([]byte, datagramBatch*t.Size)}
	for i := range datagramBatch {
		c.pattern.fill(uint64(i), r.outbox[i*t.Size:][:t.Size])
	}
	if err := r.synchronize(ctx); err != nil {
		return nil, err
	}
	r.first, r.streaming = r.status, t.Mode == Forward
	return r, nil
}

// synchronize asks until the server has answered for all that was sent.
func (r *datagramRun) synchronize(ctx context.Context) error {
	r.answered, r.heardAt = false, time.Now()
	done := func() bool { return r.answered && r.passed == r.sent }
	for wait := queryEvery; !done(); wait = min(2*wait, max(queryEvery, r.cfg.Timeout/32)) {
		if err := r.query(); err != nil {
			return err
		}
		if err := runFor(ctx, wait, r.receive, done); err != nil {
			return err
		}
	}
	return nil
}

// query fails if the server has been silent for too long.
func (r *datagramRun) query() error {
	if r.askedAt = time.Now(); r.askedAt.Sub(r.heardAt) > r.cfg.Timeout {
		why := "a server that has a secret ignores datagrams"
		if r.sendErr != nil {
			why = "sending failed: " + r.sendErr.Error()
		}
		return peerErrorf("no answer from %v in %v (%s)", r.cfg.Server, r.cfg.Timeout, why)
	}
	var b [statusLen]byte
	header{kind: kindQuery, test: r.test, seq: r.sent}.put(b[:])
	r.queried = r.sent
	r.inject(b[:])
	return nil
}

// inject sends a datagram. One that the link refuses counts as lost.
func (r *datagramRun) inject(b []byte) {
	if err := r.ep.Inject(r.peer, b); err != nil {
		r.sendErr = err
	}
}

// receive waits for a batch of entries and acts on them.
func (r *datagramRun) receive(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if _, err := r.ep.PostRecv(r.repost...); err != nil {
		return err
	}
	r.repost = r.repost[:0]
	n, err := r.ep.RxCQ().Wait(ctx, r.entries[:])
	for i := range n {
		e := &r.entries[i]
		if e.Flags&cq.Recv == 0 {
			r.sendErr = cmp.Or(e.Err, r.sendErr)
			continue
		}
		r.repost = append(r.repost, udpx.Msg{Buf: r.inboxes[e.ID], ID: e.ID})
		if h, ok := parseHeader(e.Buf); ok && e.Peer == r.peer && h.test == r.test && h.seq <= r.sent {
			r.heard(h, e)
		}
	}
	return err
}

func (r *datagramRun) heard(h header, e *cq.Entry) {
	if h.kind == kindPong && r.reply != nil {
		r.reply(h.seq, e.Len == r.Size && (!r.Verify || r.pattern.intact(h.seq, e.Buf)))
	}
	if s, ok := parseStatus(e.Buf); ok && h.kind == kindStatus && h.seq >= r.passed {
		if r.heardAt = time.Now(); s.received > r.status.received {
			r.grewAt = r.heardAt
		}
		// Counts never fall, though the network may reorder them.
		s.received, s.corrupt = max(s.received, r.status.received), max(s.corrupt, r.status.corrupt)
		r.status, r.passed, r.answered = s, h.seq, true
	}
}

func (r *datagramRun) turn(ctx context.Context) error {
	if !r.streaming {
		return r.receive(ctx)
	}
	if err := cmp.Or(ctx.Err(), r.fill()); err != nil {
		return err
	}
	if r.queryDue == nil || r.queryDue.Err() != nil {
		r.close()
		r.queryDue, r.stopTimer = context.WithTimeout(ctx, queryEvery)
	}
	if err := r.receive(r.queryDue); r.queryDue.Err() == nil {
		return err
	}
	return ctx.Err()
}

// fill sends a batch if the window has room, and a query if one is due.
func (r *datagramRun) fill() error {
	r.batch = r.batch[:0]
	for i := range min(datagramBatch, r.Window-int(r.sent-r.passed)) {
		r.batch = append(r.batch, udpx.Msg{Peer: r.peer, Buf: r.compose(kindData, i)})
	}
	n, err := r.ep.PostSend(r.batch...)
	if r.sent += uint64(n); err != nil && !errors.Is(err, udpx.ErrAgain) {
		return err
	}
	if int(r.sent-r.queried) >= max(1, r.Window/4) || time.Since(r.askedAt) >= queryEvery {
		return r.query()
	}
	return nil
}

// compose builds the datagram that is i after the next.
func (r *datagramRun) compose(k kind, i int) []byte {
	b, seq := r.outbox[i*r.Size:][:r.Size], r.sent+uint64(i)
	header{k, r.Verify, r.test, seq}.put(b)
	if r.Verify {
		r.pattern.fill(seq, b)
	}
	return b
}

func (r *datagramRun) ready() bool { return true }

func (r *datagramRun) send(time.Time) (uint64, error) {
	r.inject(r.compose(kindPing, 0))
	r.sent++
	return r.sent - 1, nil
}

func (r *datagramRun) onReply(f func(seq uint64, intact bool)) { r.reply = f }

func (r *datagramRun) progress() progress {
	return progress{out: count{r.sent, r.status.received, r.grewAt}, corrupt: r.status.corrupt}
}

func (r *datagramRun) end(ctx context.Context) error {
	r.streaming = false
	if err := r.synchronize(ctx); err != nil {
		return err
	}
	sum := Counters{Link: Printable(r.status.link), SocketDrops: r.status.socketDrops - min(r.first.socketDrops, r.status.socketDrops)}
	if r.server != nil {
		sum = sum.Plus(*r.server)
	}
	r.server = &sum
	return nil
}

func (r *datagramRun) close() {
	if r.queryDue != nil {
		r.stopTimer()
	}
}
