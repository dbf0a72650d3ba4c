package udpx

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/container"
)

// A receive is a posted buffer.
type receive struct {
	id      uint64
	context any
	buf     []byte
	pieces  int // how many of receives.pieces it scatters over instead
}

// receives is the receiving side of an endpoint.
type receives struct {
	direction
	posted container.Ring[receive]
	pieces container.Ring[[]byte]

	// burst[next:end] is on loan from the link and has yet to find receives.
	// The link is left alone meanwhile, so later datagrams wait in it.
	burst     [32]Packet
	next, end int

	// The last sender looked up.
	from    netip.AddrPort
	peer    av.Addr
	version uint64
}

func (rx *receives) holding() bool { return rx.next < rx.end }

var errRecvPeer = errors.New("Msg.Peer is set, but a receive takes a datagram from anyone")

// PostRecv adds buffers to the circular queue of receives, which datagrams fill
// in order. It returns how many it accepted, and an error about the next:
// [ErrAgain] when RxDepth is reached.
//
// Each accepted message gets one entry on RxCQ. A datagram that is too long
// fills the buffer, and the entry has [ErrTruncated] and the true Len. While no
// receive is posted, datagrams wait in the link, up to LinkInfo.RecvBuffer.
func (e *Endpoint) PostRecv(msgs ...Msg) (n int, err error) {
	p := e.posts
	if p == nil {
		return 0, postError("receive", errBurst)
	}
	p.engine.Lock()
	wasEmpty := p.rx.posted.Len() == 0
	for n < len(msgs) && err == nil {
		m := &msgs[n]
		switch {
		case p.err != nil:
			err = p.err
		case len(m.Buf) > 0 && len(m.Bufs) > 0:
			err = errBothBufs
		case m.Peer != av.Any:
			err = errRecvPeer
		case p.rx.full():
			err = ErrAgain
		default:
			*p.rx.posted.Push() = receive{id: m.ID, context: m.Context, buf: m.Buf, pieces: len(m.Bufs)}
			p.rx.pieces.Append(m.Bufs)
			p.rx.accepted++
			n++
		}
	}
	if wasEmpty { // a poller that parked then did not arm the link
		p.engine.UnlockChanged()
	} else {
		p.engine.Unlock()
	}
	return n, postError("receive", err)
}

// receive gives one burst to the posted receives and reports whether there was any.
func (p *posts) receive() bool {
	rx := &p.rx
	if rx.posted.Len() == 0 {
		return false
	}
	if !rx.holding() {
		n, err := p.link.Recv(rx.burst[:])
		if err != nil {
			p.abort(fmt.Errorf("udpx: the link broke: %w", err))
			return true
		}
		if n == 0 {
			return false
		}
		rx.next, rx.end = 0, n
	}
	for rx.holding() && rx.posted.Len() > 0 {
		pkt := &rx.burst[rx.next]
		size := len(pkt.Data)
		if pkt.Segment > 0 {
			size = min(size, pkt.Segment)
		}
		p.deliver(pkt.Data[:size], pkt.Route.Peer)
		pkt.Data = pkt.Data[size:]
		if len(pkt.Data) == 0 {
			rx.next++
		}
	}
	rx.entries.Publish()
	return true
}

// deliver completes the oldest receive.
func (p *posts) deliver(data []byte, from netip.AddrPort) {
	rx := &p.rx
	if version := p.table.Version(); from != rx.from || version != rx.version {
		rx.from, rx.peer, rx.version = from, av.Addr(p.table.Inserted(from)), version
	}
	r := rx.posted.At(0)
	entry := rx.complete(r.id, r.context, cq.Recv)
	entry.Len, entry.From, entry.Peer = len(data), from, rx.peer
	n := copy(r.buf, data)
	if r.pieces == 0 {
		entry.Buf = r.buf[:n]
	}
	for range r.pieces {
		n += copy(*rx.pieces.At(0), data[n:])
		rx.pieces.Pop()
	}
	rx.posted.Pop()
	p.stats.Received++
	if n < len(data) {
		entry.Err = ErrTruncated
		p.stats.Truncated++
	}
}
