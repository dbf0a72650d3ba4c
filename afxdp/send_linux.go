package afxdp

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// A train is built in one piece, of at most maxTrain bytes and maxSegments
	// datagrams, and Commit cuts it into frames.
	maxTrain    = 64 << 10
	maxSegments = 64

	// A path is in bulk once two rounds have each had a train of at least
	// longTrain bytes, and stays so until it has had none for bulkMemory.
	longTrain  = 8 << 10
	bulkMemory = time.Millisecond

	// resumeInterval spaces the kicks for frames that an earlier one left.
	resumeInterval = 20 * time.Microsecond

	// lingerTime bounds the wait of Close for frames to leave.
	lingerTime = 50 * time.Millisecond
)

// A sendState is the transmit side of a link.
type sendState struct {
	train []byte // the room that Reserve lends for frames
	id    uint16 // the last IPv4 identification

	// The current reservation.
	path     *path // nil if the route is not known
	size     int
	bySocket bool

	// A round is the time between two flushes that empty the socket. Flush sends
	// frames first, so a path that has used the socket stays there for the rest
	// of the round. That keeps its datagrams in order.
	round      uint64
	socketUsed bool

	// socketTrains says that paths in bulk go by the socket, for its
	// segmentation offload. trainPackets counts their datagrams.
	socketTrains bool
	trainPackets uint64

	fullLeg  *leg          // where Reserve last found no room, if it did
	resumeAt clock.Instant // when to kick again for frames that have not left
}

func (l *link) Reserve(r *udpx.Route, size int) []byte {
	if l.closed {
		return nil
	}
	tx := &l.tx
	var p *path
	if r.Port == 0 { // Only the link's own port is on AF_XDP.
		p = l.paths.find(r)
	}
	tx.path, tx.size, tx.fullLeg = p, size, nil
	tx.bySocket = p == nil || size > p.maxPayload || p.socketRound == tx.round || l.inBulk(p)
	if tx.bySocket {
		if p != nil {
			p.socketRound = tx.round
		}
		tx.socketUsed = true
		return l.socket.Reserve(r, size)
	}
	g := &l.legs[p.leg]
	room := size * g.port.Room(size, min(maxSegments, maxTrain/size))
	if room == 0 {
		tx.fullLeg = g
		return nil
	}
	return tx.train[:room:room]
}

// inBulk reports whether p's traffic should go by the socket for speed. That
// includes its short datagrams, which would otherwise overtake its trains.
func (l *link) inBulk(p *path) bool {
	return p.bulk.from != 0 && p.bulk.from <= l.tx.round && l.paths.now < p.bulk.until
}

// A bulkMeter follows the long trains of a path.
type bulkMeter struct {
	first uint64        // the first round that had one, since the last pause
	from  uint64        // the first round that may go by the socket, or zero
	until clock.Instant // when a pause begins, unless there is another train
}

// note records a long train.
func (b *bulkMeter) note(round uint64, now clock.Instant) {
	if now >= b.until {
		b.first, b.from = round, 0
	} else if b.from == 0 && round != b.first {
		b.from = round + 1
	}
	b.until = now.Add(bulkMemory)
}

func (l *link) Commit(t udpx.Train) {
	tx, p := &l.tx, l.tx.path
	if tx.bySocket {
		l.socket.Commit(t)
		if p != nil && l.inBulk(p) {
			tx.trainPackets += frame.Datagrams(t.Len, tx.size)
		}
	} else {
		l.queueFrames(p, tx.train[:t.Len], uint8(t.ECN))
	}
	if tx.socketTrains && p != nil && p.maxPayload > 0 && t.Len >= longTrain && t.Len > tx.size {
		p.bulk.note(tx.round, l.paths.now)
	}
}

// queueFrames makes a frame of each datagram in a train.
func (l *link) queueFrames(p *path, train []byte, ecn uint8) {
	g := &l.legs[p.leg]
	offload := g.port.OffloadsChecksum() && !g.nic.hasVLANs.Load()
	l.stats.TxBytes += uint64(len(train))
	for more := true; more; more = len(train) > 0 {
		payload := train[:min(l.tx.size, len(train))]
		train = train[len(payload):]
		l.tx.id++
		g.port.Queue(p.headers.Headers(payload, ecn, l.tx.id, offload), payload, offload)
		l.stats.TxPackets++
	}
	g.queued = true
}

// Flush reports no Failure for a frame. What the kernel would refuse goes by
// the socket, and a frame that the device drops is lost as it is on a wire.
func (l *link) Flush(failed func(udpx.Failure)) (pending bool) {
	if l.closed {
		return false
	}
	for i := range l.legs {
		if g := &l.legs[i]; g.queued || l.waitsForDevice(i) {
			errno := l.kick(g)
			pending = pending || errno == unix.EAGAIN
		}
	}
	if l.tx.socketUsed {
		if l.socket.Flush(failed) {
			return true
		}
		l.tx.socketUsed = false
		l.paths.now = clock.Now()
	}
	l.tx.round++
	return pending
}

func (l *link) kick(g *leg) unix.Errno {
	errno := g.port.Send()
	g.queued, g.unsent = false, g.port.Unsent()
	l.paths.now = clock.Now()
	l.tx.resumeAt = l.paths.now.Add(resumeInterval)
	return errno
}

// carries reports whether the NIC of a leg is in use and able to send.
func (l *link) carries(leg int) bool {
	state := l.dev.watcher.State()
	return state.Up && slices.Contains(state.Active, leg)
}

// waitsForDevice reports whether a leg has flushed frames that could leave and
// have not: a zero-copy driver may stop early, and a NIC may have been down.
func (l *link) waitsForDevice(leg int) bool {
	g := &l.legs[leg]
	if g.unsent {
		g.unsent = g.port.Unsent()
	}
	return g.unsent && l.carries(leg)
}

// armSend arranges a wake-up if the link waits for a device, and reports
// whether the room that Reserve lacked has come. A NIC that comes back needs no
// timer, because the watcher wakes the link.
func (l *link) armSend() (ready bool) {
	for i := range l.legs {
		g := &l.legs[i]
		full := l.tx.fullLeg == g
		// Without that NIC, the next Reserve will find room elsewhere.
		if full && (!l.carries(i) || g.port.Room(l.tx.size, 1) > 0) {
			l.tx.fullLeg = nil
			return true
		}
		if full || l.waitsForDevice(i) {
			l.retry.Reset(retryInterval)
		}
	}
	return false
}

// linger lets queued frames leave before their memory goes, as a socket's
// datagrams do after it has closed.
func (l *link) linger() {
	end := clock.Now().Add(lingerTime)
	for i := range l.legs {
		for g := &l.legs[i]; g.port.InFlight() > 0; time.Sleep(retryInterval) {
			l.kick(g)
			if clock.Now() > end || !l.carries(i) {
				break
			}
		}
	}
}

// MaxPayload stays within a frame where it can, to keep a caller that heeds it
// off the socket.
func (l *link) MaxPayload(r udpx.Route) int {
	n := l.socket.MaxPayload(r)
	if l.closed {
		return n
	}
	if p := l.paths.find(&r); p != nil && p.routed {
		n = min(n, l.paths.maxPacket-p.headers.PacketLen())
	}
	return n
}
