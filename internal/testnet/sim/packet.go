package sim

import (
	"math/bits"
	"net/netip"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/udpx"
)

// A Datagram is what the hook sees and Inject takes.
type Datagram struct {
	From, To netip.AddrPort
	Data     []byte
	ECN      udpx.ECN
	Delay    time.Duration // on top of the path's
}

// A packet is a datagram that the network owns, or a train that awaits Flush.
// It is in the agenda or in one queue of a link.
type packet struct {
	event
	Datagram
	room    []byte // all of the buffer under Data
	train   train
	ahead   journey       // through a fabric
	arrived clock.Instant // at the receiver
	spare   uint16        // the receiver's spare port that it came to, or zero

	// Before Flush:
	route   udpx.Route
	segment int
	token   uint64
}

// A train is datagrams that left together. They all go to the context that the first names.
type train struct {
	id   uint64   // zero for a datagram that is alone
	head [32]byte // of the first, with room for any ContextOffset
}

// pools holds packets by the logarithm of their room. All networks share them,
// so a short run allocates little.
var pools [bits.UintSize]sync.Pool

// newPacket returns a packet with size bytes of Data.
func newPacket(size int) *packet {
	class := bits.Len(uint(max(size, 128) - 1))
	p, ok := pools[class].Get().(*packet)
	if !ok {
		p = &packet{room: make([]byte, 1<<class)}
	}
	p.action, p.Data = p, p.room[:size:size]
	return p
}

func copyOf(d Datagram, t train) *packet {
	if t.id == 0 {
		copy(t.head[:], d.Data)
	}
	p := newPacket(len(d.Data))
	copy(p.Data, d.Data)
	d.Data = p.Data
	p.Datagram, p.train = d, t
	return p
}

// free wipes the packet, so that whoever kept a lent buffer finds out at once.
func (p *packet) free() {
	clear(p.Data)
	*p = packet{room: p.room}
	pools[bits.Len(uint(len(p.room)-1))].Put(p)
}

// wireSize is the size of the IP packet that carries size bytes to an address.
func wireSize(to netip.Addr, size int) int {
	if to.Is4() {
		return 20 + 8 + size
	}
	return 40 + 8 + size
}

// freeAll frees the packets, and returns their slice emptied.
func freeAll(packets []*packet) []*packet {
	for _, p := range packets {
		p.free()
	}
	clear(packets)
	return packets[:0]
}
