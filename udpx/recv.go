package udpx

import (
	"cmp"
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
}

func (rx *receives) holding() bool { return rx.next < rx.end }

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
		err = p.admits(&p.rx.direction, m)
		if err == nil {
			*p.rx.posted.Push() = receive{id: m.ID, context: m.Context, buf: m.Buf, pieces: len(m.Bufs)}
			p.rx.pieces.Append(m.Bufs)
			p.rx.accepted++
			n++
		}
	}
	p.unlock(wasEmpty) // A poller that parked then did not arm the link.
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
		peer := av.Addr(p.table.Inserted(pkt.Route.Peer))
		for rx.posted.Len() > 0 {
			size := min(len(pkt.Data), cmp.Or(pkt.Segment, len(pkt.Data)))
			p.deliver(pkt.Data[:size], pkt.Route.Peer, peer)
			pkt.Data = pkt.Data[size:]
			if len(pkt.Data) == 0 {
				rx.next++
				break
			}
		}
	}
	rx.entries.Publish()
	return true
}

// deliver completes the oldest receive.
func (p *posts) deliver(data []byte, from netip.AddrPort, peer av.Addr) {
	rx := &p.rx
	r := rx.posted.At(0)
	entry := rx.complete(r.id, r.context, cq.Recv)
	entry.Len, entry.From, entry.Peer = len(data), from, peer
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
