package afxdp

import (
	"errors"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// maxBatch is how many frames one Recv takes.
	maxBatch = 128

	// recently is how long a source counts as busy after it had a datagram.
	recently = 2 * time.Millisecond

	// socketInterval spaces the looks at the kernel socket, which are system
	// calls, while the rings are busy and the socket is not.
	socketInterval = 100 * time.Microsecond

	// socketTurns is how many batches in a row the socket may deliver before
	// the rings get a turn.
	socketTurns = 8
)

// A recvState is the receiving side of a link.
type recvState struct {
	frames [maxBatch][]byte
	lender *leg // whose frames the last Recv lent, if any
	turn   int  // the leg that Recv looks at first

	lastFrame  clock.Instant
	lastSocket clock.Instant
	socketDue  clock.Instant
	socketRun  int // batches in a row from the socket

	badChecksum, badFrame uint64
}

func (l *link) Recv(pkts []udpx.Packet) (int, error) {
	rx := &l.rx
	rx.refill()
	if err := l.broken(); err != nil {
		return 0, err
	}
	now := clock.Now()
	l.paths.now = now
	for i := range l.legs {
		if now >= l.tx.resumeAt && l.waitsForDevice(i) { // An earlier kick has left frames.
			l.kick(&l.legs[i])
		}
	}

	// The socket goes first: a flow starts there, until its next hop is known.
	if now >= rx.socketDue {
		if rx.socketRun == socketTurns {
			rx.socketRun = 0
			if n := l.recvFrames(pkts, now); n > 0 {
				return n, nil
			}
		}
		n, err := l.socket.Recv(pkts)
		if n > 0 || err != nil {
			rx.lastSocket = now
			rx.socketRun++
			return n, err
		}
		rx.socketRun = 0
		if now.Sub(rx.lastFrame) < recently && now.Sub(rx.lastSocket) > recently {
			rx.socketDue = now.Add(socketInterval)
		}
	}
	return l.recvFrames(pkts, now), nil
}

// refill takes back the frames that were last lent.
func (rx *recvState) refill() {
	if rx.lender != nil {
		rx.lender.port.Refill()
		rx.lender = nil
	}
}

// recvFrames takes a batch from the next leg that has one.
func (l *link) recvFrames(pkts []udpx.Packet, now clock.Instant) int {
	rx := &l.rx
	rx.refill() // this Recv may have taken a batch already, and found it all damaged
	frames := rx.frames[:min(len(pkts), maxBatch)]
	for range l.legs {
		g := &l.legs[rx.turn]
		rx.turn++
		if rx.turn == len(l.legs) {
			rx.turn = 0
		}
		n := g.port.Recv(frames)
		if n == 0 && now.Sub(g.lastFrame) < recently {
			g.port.BusyPoll()
			n = g.port.Recv(frames)
		}
		if n > 0 {
			rx.lender, rx.lastFrame, g.lastFrame = g, now, now
			return l.parse(pkts, frames[:n], g.nic.layout.TakesUnfinished)
		}
	}
	return 0
}

// parse describes the sound frames in pkts, and returns how many there are.
func (l *link) parse(pkts []udpx.Packet, frames [][]byte, allowUnfinished bool) (n int) {
	for _, b := range frames {
		var d frame.Datagram
		if err := d.Parse(b, allowUnfinished); err != nil {
			if errors.Is(err, frame.ErrChecksum) {
				l.rx.badChecksum++
			} else {
				l.rx.badFrame++
			}
			continue
		}
		if d.Dst.Port() != l.bound.port {
			continue // it was on its way to the link that had these sockets before
		}
		route := udpx.Route{Peer: d.Src, Local: d.Dst.Addr()}
		if route.Local.Is6() {
			route.Peer = netip.AddrPortFrom(l.scoped(d.Src.Addr()), d.Src.Port())
			route.Local = l.scoped(route.Local)
		}
		pkts[n] = udpx.Packet{Route: route, Data: d.Payload, ECN: udpx.ECN(d.ECN)}
		n++
		l.stats.RxPackets++
		l.stats.RxBytes += uint64(len(d.Payload))
	}
	return n
}

// scoped gives a link-local address its zone, as the socket link does.
func (l *link) scoped(a netip.Addr) netip.Addr {
	if a.IsLinkLocalUnicast() {
		return a.WithZone(l.dev.watcher.State().Name)
	}
	return a
}
