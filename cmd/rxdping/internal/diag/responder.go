package diag

import (
	"cmp"
	"net/netip"
	"runtime"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// ownToken marks the responder's trains among those of rxd.
	ownToken = ^uint64(0)
	// responderSpin is rxd's default spin. The endpoint never sees test
	// datagrams, so it would otherwise sleep between any two of them.
	responderSpin = 100 * time.Microsecond
	// dropsEvery spares a stream the system call behind a link's statistics.
	dropsEvery = time.Millisecond
)

// A responder is a link that answers test datagrams itself and passes the rest
// up, so that one port serves both kinds of client.
type responder struct {
	udpx.Link
	name     string
	openedAt time.Time
	knowsAge bool // whether the link tells how long a packet has waited

	flows container.Recent[flowKey, *status]

	receivedAt time.Time // when Recv last found test datagrams
	dropsAt    time.Time
	drops      uint64
	unsent     bool
	failures   []udpx.Failure // of rxd's trains, met while flushing ours
	onFailure  func(udpx.Failure)
}

type flowKey struct {
	from netip.AddrPort
	test uint16
}

func newResponder(inner udpx.Link) udpx.Link {
	r := &responder{Link: inner, name: inner.Info().Name, flows: container.Recent[flowKey, *status]{Limit: maxClients}}
	r.openedAt, r.knowsAge = time.Now(), runtime.GOOS == "linux" && r.name == "sockets"
	r.onFailure = func(f udpx.Failure) {
		if f.Token != ownToken {
			r.failures = append(r.failures, f)
		}
	}
	return r
}

func (r *responder) Unwrap() udpx.Link { return r.Link }

func (r *responder) Recv(pkts []udpx.Packet) (int, error) {
	n, err := r.Link.Recv(pkts)
	kept := 0
	for i := range pkts[:n] {
		if _, ours := parseHeader(pkts[i].Data); ours {
			if kept == i { // it is the first of them
				r.receivedAt = time.Now()
			}
			r.answerTrain(&pkts[i])
			continue
		}
		if kept != i {
			pkts[kept] = pkts[i]
		}
		kept++
	}
	if r.unsent {
		r.unsent = r.Link.Flush(r.onFailure)
	}
	return kept, err
}

func (r *responder) Flush(failed func(udpx.Failure)) bool {
	pending := r.Link.Flush(r.onFailure)
	for _, f := range r.failures {
		failed(f)
	}
	r.failures = r.failures[:0]
	return pending
}

func (r *responder) Arm(w *udpx.Waker) bool {
	return time.Since(r.receivedAt) < responderSpin || r.Link.Arm(w)
}

func (r *responder) answerTrain(p *udpx.Packet) {
	var flow *status
	var test uint16
	for b := range slices.Chunk(p.Data, cmp.Or(p.Segment, len(p.Data), 1)) {
		h, ok := parseHeader(b)
		switch {
		case !ok || len(b) > MaxDatagram:
		case h.kind == kindPing:
			r.answer(&p.Route, len(b), func(room []byte) {
				copy(room, b)
				room[kindOffset] = byte(kindPong)
			})
		case h.kind == kindData:
			if flow == nil || test != h.test {
				flow, test = r.flow(flowKey{p.Route.Peer, h.test}), h.test
			}
			flow.Received++
			if h.verify && !datagramPattern().matches(h.seq, b[headerLen:]) {
				flow.Corrupt++
			}
		case h.kind == kindQuery:
			r.answerQuery(p, h, b)
		}
	}
}

func (r *responder) answerQuery(p *udpx.Packet, h header, b []byte) {
	query, ok := parseStatus(b)
	if !ok {
		return
	}
	s := *r.flow(flowKey{p.Route.Peer, h.test})
	s.SocketDrops, h.kind = r.socketDrops(), kindStatus
	s.SentAt, s.ArrivedAt, s.Waited = query.SentAt, r.receivedAt.Sub(r.openedAt)-p.Age, -1
	if r.knowsAge {
		s.Waited = p.Age + time.Since(r.receivedAt)
	}
	copy(s.Link[:], r.name)
	copy(s.Version[:], Version())
	r.answer(&p.Route, statusLen, func(room []byte) {
		h.put(room)
		s.put(room)
	})
}

// answer sends one datagram. If the link is full it is lost, like any other.
func (r *responder) answer(route *udpx.Route, size int, fill func(room []byte)) {
	r.unsent = true
	room := r.Reserve(route, size)
	if room == nil {
		r.Link.Flush(r.onFailure)
		room = r.Reserve(route, size)
	}
	if room != nil {
		fill(room)
		r.Commit(udpx.Train{Len: size, Token: ownToken})
	}
}

func (r *responder) flow(key flowKey) *status {
	s, ok := r.flows.Get(key)
	if !ok {
		s = new(status)
		r.flows.Put(key, s)
	}
	return s
}

func (r *responder) socketDrops() uint64 {
	if now := time.Now(); now.Sub(r.dropsAt) > dropsEvery {
		r.drops, r.dropsAt = r.Stats().RxDropped, now
	}
	return r.drops
}
