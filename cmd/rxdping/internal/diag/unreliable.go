package diag

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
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
	// firstWindow is how many datagrams a stream sends before its first answer.
	firstWindow = 16
)

// unreliable is the transport over bare datagrams.
type unreliable struct {
	cfg     ClientConfig
	ep      *udpx.Endpoint
	peer    av.Addr
	pattern datagramPattern
	test    uint16
	server  serverRecord
	// These are the last and the shortest round trip outside the server, in nanoseconds.
	rtt, leastRTT atomic.Int64
	entries       [4 * datagramBatch]cq.Entry
	inboxes       [datagramBatch][]byte
	repost        []udpx.Msg
	// complaint is the latest ICMP error since the server last answered.
	complaint atomic.Pointer[udpx.ICMPError]
}

func dialDatagram(cfg ClientConfig) (*unreliable, error) {
	c := &unreliable{cfg: cfg, pattern: newDatagramPattern(), test: uint16(rand.Uint32())}
	ep, err := udpx.Open(udpx.Config{Addr: cfg.Endpoint.Addr, Driver: wrapper{cfg.Endpoint.Driver, c.watchICMP}})
	if err != nil {
		return nil, err
	}
	c.ep = ep
	c.peer, err = ep.AV().Insert(cfg.Server)
	if err != nil {
		c.close()
		return nil, err
	}
	for i := range c.inboxes {
		c.inboxes[i] = make([]byte, MaxDatagram)
		c.repost = append(c.repost, udpx.Msg{Buf: c.inboxes[i], ID: uint64(i)})
	}
	return c, nil
}

// watchICMP keeps the network's complaints, since they can explain a silence.
func (c *unreliable) watchICMP(link udpx.Link) udpx.Link {
	watcher, ok := udpx.As[udpx.ICMPWatcher](link)
	if !ok {
		return link
	}
	watcher.WatchICMP(func(e udpx.ICMPError, _ []byte) {
		if e.To.Port() == c.cfg.Server.Port() {
			c.complaint.Store(&e)
		}
	})
	return link
}

func (c *unreliable) close() { _ = c.ep.Close() } // nothing is left to send

func (c *unreliable) report() Report {
	s, link := c.ep.Stats(), c.ep.Info()
	own := Counters{Link: link.Name, Packets: s.Sent + s.Received, Sent: s.Sent}
	own.SocketDrops = s.Link.RxDropped
	if s.SendErrors > 0 {
		own.Drops = map[string]uint64{"send_failed": s.SendErrors}
	}
	r := c.server.report()
	r.Client, r.Link, r.Extra = own, link, s.Link.Extra
	return r
}

func (c *unreliable) pulse() pulse {
	return pulse{heard: c.ep.Stats().Received, rtt: time.Duration(c.rtt.Load()), leastRTT: time.Duration(c.leastRTT.Load())}
}

// A datagramRun is the client's side of a datagram test. Its stream has a
// window, so that it floods nobody. Queries go among the data, and the answer to
// one shows that all that was sent before it has left the network.
type datagramRun struct {
	Test
	*unreliable
	sent, passed uint64 // datagrams, and those no longer on their way
	queried      uint64 // the value of sent in the last query
	streaming    bool
	sendErr      error

	openedAt, startedAt time.Time // before the first query, and after its answer
	fullSince           time.Time // zero while the window has room
	totals              datagramTotals
	leastOneWay         time.Duration // includes the offset between the two clocks

	first, status status
	answered      bool
	askedAt       time.Time
	silence       time.Duration // for which queries have had no answer
	grewAt        time.Time     // when status.Received last did
	reply         func(seq uint64, intact bool)
	outbox        []byte
	batch         []udpx.Msg
}

func (c *unreliable) begin(ctx context.Context, t Test, _ time.Duration) (exchange, error) {
	if most := min(MaxDatagram, c.ep.Info().MaxDatagram); t.Size < MinDatagram || t.Size > most {
		return nil, fmt.Errorf("a datagram on this link has %d to %d bytes, not %d", MinDatagram, most, t.Size)
	}
	c.test++
	c.complaint.Store(nil)
	r := &datagramRun{Test: t, unreliable: c, openedAt: time.Now(), leastOneWay: Forever, outbox: make([]byte, datagramBatch*t.Size)}
	for i := range datagramBatch {
		c.pattern.fill(uint64(i), r.outbox[i*t.Size:][:t.Size])
	}
	if err := r.synchronize(ctx); err != nil {
		return nil, err
	}
	r.first, r.streaming = r.status, t.Mode == Forward
	r.startedAt, r.totals = time.Now(), datagramTotals{}
	return r, nil
}

// synchronize asks until the server has answered for all that was sent.
func (r *datagramRun) synchronize(ctx context.Context) error {
	r.answered, r.silence, r.askedAt = false, 0, time.Now()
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
	// A long gap between queries means that this process was stopped, and not the server.
	now := time.Now()
	r.silence += min(now.Sub(r.askedAt), max(r.cfg.Timeout/4, 2*queryEvery))
	r.askedAt = now
	if r.silence > r.cfg.Timeout {
		return r.silenceError()
	}
	var b [statusLen]byte
	header{kind: kindQuery, test: r.test, seq: r.sent}.put(b[:])
	status{SentAt: r.askedAt.Sub(r.openedAt)}.put(b[:])
	r.queried = r.sent
	r.inject(b[:])
	return nil
}

func (r *datagramRun) silenceError() error {
	why := ""
	switch complaint := r.complaint.Load(); {
	case complaint != nil:
		why = " (" + complaint.Error() + ")"
	case r.sendErr != nil:
		why = " (sending failed: " + r.sendErr.Error() + ")"
	case r.startedAt.IsZero():
		why = " (a server that has a secret or a certificate ignores datagrams)"
	}
	return peerErrorf("no answer from %v in %v%s", r.cfg.Server, r.cfg.Timeout, why)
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
	if h.kind != kindStatus || h.seq < r.passed {
		return
	}
	if s, ok := parseStatus(e.Buf); ok {
		now := time.Now()
		r.silence = 0
		r.complaint.Store(nil) // An answer shows that the complaint no longer holds.
		if s.Received > r.status.Received {
			r.grewAt = now
		}
		// Counts never fall, though the network may reorder them.
		s.Received, s.Corrupt = max(s.Received, r.status.Received), max(s.Corrupt, r.status.Corrupt)
		s.SocketDrops = max(s.SocketDrops, r.status.SocketDrops)
		r.status, r.passed, r.answered = s, h.seq, true
		r.addTiming(s, now)
	}
}

// addTiming splits a query's round trip into the waits in the server and in the network.
func (r *datagramRun) addTiming(s status, now time.Time) {
	if r.server.version == "" {
		r.server.version = paddedText(s.Version[:])
	}
	rtt := now.Sub(r.openedAt) - s.SentAt
	outside := max(rtt-max(s.Waited, 0), 1)
	least := min(outside, cmp.Or(time.Duration(r.leastRTT.Load()), outside))
	r.rtt.Store(int64(outside))
	r.leastRTT.Store(int64(least))
	if s.Waited < 0 {
		return
	}
	oneWay := s.ArrivedAt - s.SentAt
	r.leastOneWay = min(r.leastOneWay, oneWay)
	r.totals.roundTrips += rtt
	r.totals.inServer += s.Waited
	// A queue on the way out lengthens both times. A busy client lengthens only
	// the round trip, and clocks that drift apart only the one-way time.
	r.totals.inQueues += min(oneWay-r.leastOneWay, outside-least)
}

func (r *datagramRun) turn(ctx context.Context) error {
	if !r.streaming {
		return r.receive(ctx)
	}
	if err := cmp.Or(ctx.Err(), r.fill()); err != nil {
		return err
	}
	pause := Forever // The caller's own deadlines come often enough for the queries.
	if r.BitRate > 0 {
		pause = max(minPause, r.TimeFor(r.sent+1)-time.Since(r.startedAt))
	}
	return waitAtMost(ctx, pause, r.receive)
}

// timeFullWindow counts the time since the last call, if the window was full then.
func (r *datagramRun) timeFullWindow(now time.Time, full bool) {
	if !r.fullSince.IsZero() {
		r.totals.windowFull += now.Sub(r.fullSince)
	}
	r.fullSince = time.Time{}
	if full {
		r.fullSince = now
	}
}

// fill sends a batch if the window has room, and a query if one is due.
func (r *datagramRun) fill() error {
	now := time.Now()
	// The window starts small and doubles each round trip. Otherwise the first
	// answer on a slow path would come so late as to look like an outage.
	window := min(uint64(r.Window), firstWindow+r.passed)
	perQuery := max(1, window/4)
	room, due := window-(r.sent-r.passed), r.allowed(now.Sub(r.startedAt))-r.sent
	r.timeFullWindow(now, room == 0 && due > 0)
	r.batch = r.batch[:0]
	for i := range int(min(datagramBatch, perQuery, room, due)) {
		r.batch = append(r.batch, udpx.Msg{Peer: r.peer, Buf: r.compose(kindData, i)})
	}
	n, err := r.ep.PostSend(r.batch...)
	r.sent += uint64(n)
	if err != nil && !errors.Is(err, udpx.ErrAgain) {
		return err
	}
	if r.sent-r.queried >= perQuery || time.Since(r.askedAt) >= queryEvery {
		return r.query()
	}
	return nil
}

// compose builds datagram i of the next batch.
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

func (r *datagramRun) finished() bool { return r.Count > 0 && r.sent >= r.Count }

func (r *datagramRun) progress() progress {
	totals := r.totals
	totals.passed, totals.received, totals.socketDrops = r.passed, r.status.Received, r.status.SocketDrops-r.first.SocketDrops
	return progress{out: Operations{Sent: r.sent, Received: r.status.Received, last: r.grewAt}, corrupt: r.status.Corrupt, datagrams: totals}
}

func (r *datagramRun) end(ctx context.Context) error {
	r.streaming = false
	began := time.Now()
	if err := r.synchronize(ctx); err != nil {
		return err
	}
	r.totals.windowFull += time.Since(began) // here too the sender waits for answers
	r.server.addTest(Counters{Link: paddedText(r.status.Link[:]), Trouble: Trouble{SocketDrops: r.status.SocketDrops - r.first.SocketDrops}})
	return nil
}

// close leaves the endpoint open, for the next test.
func (r *datagramRun) close() {}
