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
	cfg           ClientConfig
	ep            *udpx.Endpoint
	peer          av.Addr
	test          uint16
	rtt, leastRTT time.Duration // the last and the shortest round trip outside the server
	entries       [4 * datagramBatch]cq.Entry
	repost, batch []udpx.Msg
	// complaint is the latest ICMP error since the server last answered.
	complaint atomic.Pointer[udpx.ICMPError]
	datagramRun
}

// A datagramRun is the client's side of a datagram test. Its stream has a
// window, so that it floods nobody. Queries go among the data, and the answer to
// one shows that all that was sent before it has left the network.
type datagramRun struct {
	Test
	datagramTotals
	sent    uint64 // datagrams
	queried uint64 // the value of sent in the last query
	stopped bool   // only queries are sent, as before the test and after it
	sendErr error

	openedAt, startedAt time.Time     // before the first query, and after its answer
	leastOneWay         time.Duration // includes the offset between the two clocks

	first, status status
	answered      bool // since it was stopped
	askedAt       time.Time
	silence       time.Duration // for which queries have had no answer
	grewAt        time.Time     // when status.Received last did
	onReply       replyFunc
	outbox        []byte
}

func dialDatagram(cfg ClientConfig) (_ transport, err error) {
	r := &unreliable{cfg: cfg, test: uint16(rand.Uint32())}
	for range datagramBatch {
		r.repost = append(r.repost, udpx.Msg{Buf: make([]byte, MaxDatagram)})
	}
	peers := av.New()
	r.peer = cfg.Server.insert(peers)
	r.ep, err = udpx.Open(udpx.Config{Addr: cfg.Endpoint.Addr, AV: peers, Driver: Wrapper{cfg.Endpoint.Driver, r.watchICMP}})
	return r, err
}

// watchICMP keeps the network's complaints, since they can explain a silence.
func (r *unreliable) watchICMP(link udpx.Link) udpx.Link {
	if watcher, ok := udpx.As[udpx.ICMPWatcher](link); ok {
		watcher.WatchICMP(func(e udpx.ICMPError, _ []byte) {
			if e.To.Port() == r.cfg.Server.Addr.Port() {
				r.complaint.Store(&e)
			}
		})
	}
	return link
}

func (r *unreliable) close() { _ = r.ep.Close() } // nothing is left to send

func (r *unreliable) report() Report {
	s, link := r.ep.Stats(), r.ep.Info()
	own := Counters{Link: link.Name, Packets: s.Sent + s.Received, Sent: s.Sent}
	own.SocketDrops = s.Link.RxDropped
	if s.SendErrors > 0 {
		own.Drops = map[string]uint64{"send_failed": s.SendErrors}
	}
	return Report{Client: own, Link: link, Extra: s.Link.Extra, ServerVersion: paddedText(r.first.Version[:])}
}

func (r *unreliable) pulse() pulse {
	return pulse{heard: r.ep.Stats().Received, rtt: r.rtt, leastRTT: r.leastRTT}
}

func (r *unreliable) begin(ctx context.Context, t Test, onReply replyFunc) error {
	if most := min(MaxDatagram, r.ep.Info().MaxDatagram); t.Size < MinDatagram || t.Size > most {
		return fmt.Errorf("a datagram on this link has %d to %d bytes, not %d", MinDatagram, most, t.Size)
	}
	r.test++
	r.complaint.Store(nil)
	r.datagramRun = datagramRun{Test: t, first: r.first, onReply: onReply, openedAt: time.Now(), leastOneWay: Forever}
	r.outbox = newPattern(datagramBatch * t.Size)
	r.stop()
	for wait := queryEvery; !r.answered; wait = min(2*wait, max(queryEvery, r.cfg.Timeout/32)) {
		if err := runFor(ctx, wait, r.turn, func() bool { return r.answered }); err != nil {
			return err
		}
	}
	r.first, r.stopped = r.status, false
	r.startedAt, r.datagramTotals = time.Now(), datagramTotals{}
	return nil
}

func (r *unreliable) stop() {
	r.stopped, r.answered, r.silence, r.askedAt = true, false, 0, time.Now()
	r.query()
}

func (r *unreliable) ended() *Counters {
	if !r.answered || r.Passed < r.sent {
		return nil
	}
	return &Counters{Link: paddedText(r.status.Link[:]), Trouble: Trouble{SocketDrops: r.SocketDrops}}
}

func (r *unreliable) query() {
	// A long gap between queries means that this process was stopped, and not the server.
	now := time.Now()
	r.silence += min(now.Sub(r.askedAt), max(r.cfg.Timeout/4, 2*queryEvery))
	r.askedAt, r.queried = now, r.sent
	query := status{SentAt: now.Sub(r.openedAt)}
	r.inject(query.datagram(new([statusLen]byte), header{kind: kindQuery, test: r.test, seq: r.sent}))
}

func (r *unreliable) whySilent() string {
	switch complaint := r.complaint.Load(); {
	case complaint != nil:
		return " (" + complaint.Error() + ")"
	case r.sendErr != nil:
		return " (sending failed: " + r.sendErr.Error() + ")"
	case r.startedAt.IsZero():
		return " (a server that has a secret or a certificate ignores datagrams)"
	}
	return ""
}

// inject sends a datagram. One that the link refuses counts as lost.
func (r *unreliable) inject(b []byte) { r.sendErr = cmp.Or(r.ep.Inject(r.peer, b), r.sendErr) }

// receive waits for a batch of entries and acts on them.
func (r *unreliable) receive(ctx context.Context) error {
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
		r.repost = append(r.repost, udpx.Msg{Buf: e.Buf[:cap(e.Buf)]})
		switch h, ok := parseHeader(e.Buf); {
		case !ok || e.Peer != r.peer || h.test != r.test || h.seq > r.sent:
		case h.kind == kindPong && r.Mode == RoundTrip:
			r.onReply(h.seq, e.Len == r.Size && (!r.Verify || datagramPattern().matches(h.seq, e.Buf[headerLen:])))
		case h.kind == kindStatus && h.seq >= r.Passed:
			r.heard(h.seq, e.Buf)
		}
	}
	return err
}

// heard takes the answer to the query that followed so many datagrams.
func (r *unreliable) heard(passed uint64, answer []byte) {
	s, ok := parseStatus(answer)
	if !ok {
		return
	}
	now := time.Now()
	r.complaint.Store(nil) // An answer shows that the complaint no longer holds.
	if s.Received > r.status.Received {
		r.grewAt = now
	}
	// Counts never fall, though the network may reorder them.
	s.Received, s.Corrupt = max(s.Received, r.status.Received), max(s.Corrupt, r.status.Corrupt)
	s.SocketDrops = max(s.SocketDrops, r.status.SocketDrops)
	r.status, r.answered, r.silence = s, true, 0
	r.Passed, r.Received, r.SocketDrops = passed, s.Received, s.SocketDrops-r.first.SocketDrops

	// The round trip splits into the waits in the server and in the network.
	rtt := now.Sub(r.openedAt) - s.SentAt
	r.rtt = max(rtt-max(s.Waited, 0), 1)
	r.leastRTT = min(r.rtt, cmp.Or(r.leastRTT, r.rtt))
	if s.Waited < 0 {
		return
	}
	oneWay := s.ArrivedAt - s.SentAt
	r.leastOneWay = min(r.leastOneWay, oneWay)
	r.RoundTrips += rtt
	r.InServer += s.Waited
	// A queue on the way out lengthens both times. A busy client lengthens only
	// the round trip, and clocks that drift apart only the one-way time.
	r.InQueues += min(oneWay-r.leastOneWay, r.rtt-r.leastRTT)
}

// turn sends a batch if the window has room, and a query if one is due. Then it
// waits. The caller's own deadlines come often enough for the queries.
func (r *unreliable) turn(ctx context.Context) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err() // Wait does not check the context while entries keep coming
	case r.Mode == RoundTrip && !r.stopped:
		return r.receive(ctx)
	}
	now, pause := time.Now(), Forever
	// The window starts small and doubles each round trip. Otherwise the first
	// answer on a slow path would come so late as to look like an outage.
	window := min(uint64(r.Window), firstWindow+r.Passed)
	perQuery := max(1, window/4)
	room, due := window-(r.sent-r.Passed), r.allowed(now.Sub(r.startedAt))-r.sent
	if !r.stopped {
		r.batch = r.batch[:0]
		for i := range int(min(datagramBatch, perQuery, room, due)) {
			r.batch = append(r.batch, udpx.Msg{Peer: r.peer, Buf: r.compose(kindData, i)})
		}
		n, err := r.ep.PostSend(r.batch...)
		if err != nil && !errors.Is(err, udpx.ErrAgain) {
			return err
		}
		r.sent += uint64(n)
		if r.BitRate > 0 {
			pause = max(minPause, r.TimeFor(r.sent+1)-time.Since(r.startedAt))
		}
	}
	if r.sent-r.queried >= perQuery || time.Since(r.askedAt) >= queryEvery {
		r.query()
	}
	if r.silence > r.cfg.Timeout {
		return PeerErrorf("no answer from %v in %v%s", r.cfg.Server.Addr, r.cfg.Timeout, r.whySilent())
	}
	err := waitAtMost(ctx, pause, r.receive)
	if r.stopped || room == 0 && due > 0 { // The sender has waited for answers.
		r.WindowFull += time.Since(now)
	}
	return err
}

// compose builds datagram i of the next batch.
func (r *unreliable) compose(k kind, i int) []byte {
	b, seq := r.outbox[i*r.Size:][:r.Size], r.sent+uint64(i)
	header{k, r.Verify, r.test, seq}.put(b)
	if r.Verify {
		copy(b[headerLen:], datagramPattern().payload(seq))
	}
	return b
}

func (r *unreliable) ready() bool { return true }

func (r *unreliable) send(time.Time) (uint64, error) {
	r.inject(r.compose(kindPing, 0))
	r.sent++
	return r.sent - 1, nil
}

func (r *unreliable) finished() bool { return r.Count > 0 && r.sent >= r.Count }

func (r *unreliable) progress() progress {
	return progress{out: Counts{r.sent, r.Received, r.status.Corrupt}, outAt: r.grewAt, datagrams: r.datagramTotals}
}
