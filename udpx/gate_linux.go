package udpx

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/hostnet"
)

// A neighbourGate keeps hosts that are switched off from stalling the others.
//
// Linux holds a datagram for 3 s while it asks for its next hop's link address,
// and charges the socket meanwhile (__neigh_event_send). Enough of them fill the
// send buffer, or the neighbour table. So the gate looks now and then at what the
// socket holds. While that is much, it asks about each train's next hop, and
// refuses those that would wait beyond their part of the buffer or the table.
type neighbourGate struct {
	kernel neighbourSource
	buffer int // the socket's, as the kernel counts

	held          int // by the socket, at the last look
	bytes, trains int // admitted since then

	resolved hostnet.Cache[netip.Addr, struct{}]
	asked    container.Ring[netip.Addr] // those that we have had the kernel resolve, oldest first
}

// A neighbourSource is the kernel, as a neighbourGate sees it.
type neighbourSource interface {
	// held returns the bytes that are charged to the socket.
	held() int
	lookup(peer netip.Addr) hostnet.Resolution
	// solicit starts a resolution that is not charged to the socket.
	solicit(peer netip.Addr)
	tableSize() int
}

const (
	// packetOverhead is about what the kernel charges for a packet beside its bytes.
	packetOverhead = 1 << 10
	// The gate looks after this many trains, or an eighth of the buffer. It
	// asks about hops from watchedBytes on, which is some forty small packets.
	trainsPerLook = 64
	watchedBytes  = 32 << 10
	// resolvedTime is how long a hop is trusted. The kernel takes longer to give one up.
	resolvedTime = time.Second
)

var errUnresolved = errors.New("its next hop has not answered ARP or NDP, and too much waits for such hosts already")

// beginBatch is called when all that was admitted has gone to the kernel.
func (g *neighbourGate) beginBatch() {
	if g.trains >= trainsPerLook || g.bytes >= g.buffer/8 {
		g.held, g.bytes, g.trains = g.kernel.held(), 0, 0
	}
}

// needsLook reports whether the batch should end, so that the gate can look
// again. A full socket takes no more until half of it is free, so what waits for
// neighbours has to stay below that.
func (g *neighbourGate) needsLook() bool { return g.bytes >= g.buffer/4 }

// admit reports whether size bytes may go to the kernel now.
func (g *neighbourGate) admit(peer netip.Addr, size int) bool {
	g.trains++
	if g.held > min(watchedBytes, g.buffer/16) && !g.admitWatched(peer) {
		return false
	}
	g.bytes += size + packetOverhead
	return true
}

func (g *neighbourGate) admitWatched(peer netip.Addr) bool {
	if _, resolved := g.resolved.Get(peer); resolved {
		return true
	}
	mayWait := g.held+g.bytes < g.buffer/4
	state := g.kernel.lookup(peer)
	if state == hostnet.Unresolved {
		if !g.tableHasRoom() {
			return false
		}
		*g.asked.Push() = peer
		if !mayWait {
			g.kernel.solicit(peer) // If the host is there, a later train finds it resolved.
			state = g.kernel.lookup(peer)
		}
	}
	if state == hostnet.Resolved {
		g.resolved.Put(peer, struct{}{}, resolvedTime)
		return true
	}
	return mayWait
}

// tableHasRoom leaves three eighths of the neighbour table to hosts that answer.
func (g *neighbourGate) tableHasRoom() bool {
	if g.asked.Len() < max(1, g.kernel.tableSize()*5/8) {
		return true
	}
	oldest := *g.asked.At(0)
	g.asked.Pop()
	if g.kernel.lookup(oldest) != hostnet.Resolving {
		return true
	}
	*g.asked.Push() = oldest
	return false
}

// discardPort is where a datagram goes that is sent only to start a resolution (RFC 863).
const discardPort = 9

// held, lookup, solicit and tableSize make a socketLink a neighbourSource.
func (l *socketLink) held() int {
	bytes, _ := unix.IoctlGetUint32(l.fd, unix.SIOCOUTQ) // Zero leaves the gate open.
	return int(bytes)
}

func (l *socketLink) lookup(peer netip.Addr) hostnet.Resolution {
	iface, err := l.zones.index(cmp.Or(peer.Zone(), l.cfg.Interface))
	if err != nil || !peer.IsValid() {
		return hostnet.Resolved
	}
	return l.neighbours.Lookup(peer, l.info.LocalAddr.Addr(), iface)
}

// solicit sends an empty datagram from a socket of its own, and closes that. If
// it fails, the next train for the peer tries again.
func (l *socketLink) solicit(peer netip.Addr) {
	_ = l.withConnected(netip.AddrPortFrom(peer, discardPort), func(fd int) error { return unix.Send(fd, nil, 0) })
}

func (l *socketLink) tableSize() int { return l.neighbours.Limit() }
