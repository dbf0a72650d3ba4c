package libfabric

import (
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// A train packs the packets for one peer into as few of the link's trains as it
// can: runs of one size, each of which may end with a shorter packet. So an ack
// that follows a message leaves in the same system call. Between begin and
// commit, nothing else may use the link.
type train struct {
	link        channel.Link
	total, peer *channel.Traffic // peer may be nil
	committed   bool             // since the last Transmit

	route udpx.Route
	mtu   int

	room       []byte
	size, used int
	packets    uint64
	ended      bool // no packet may join those in room
}

func (t *train) begin(r *udpx.Route, mtu int, peer *channel.Traffic) {
	t.route, t.mtu, t.peer = *r, mtu, peer
}

// add returns the room for a packet of n bytes, or nil if the link is full.
func (t *train) add(n int) []byte {
	if t.ended || n > t.size || t.used+n > len(t.room) {
		t.commit()
		t.room = t.link.Reserve(&t.route, n)
		if t.room == nil {
			return nil
		}
		t.size = n
	}
	// A packet that IP must fragment cannot be part of a train.
	t.ended = n < t.size || n > t.mtu
	t.used += n
	t.packets++
	return t.room[t.used-n : t.used]
}

// withdraw takes back the packet that add last returned.
func (t *train) withdraw(b []byte) {
	t.used -= len(b)
	t.packets--
}

// send adds p and reports whether there was room.
func (t *train) send(p *fiwire.Packet) bool {
	b := t.add(p.HeaderLen() + len(p.Payload))
	if b != nil {
		p.Append(b[:0])
	}
	return b != nil
}

func (t *train) commit() {
	if t.used > 0 {
		t.link.Commit(udpx.Train{Len: t.used})
		t.committed = true
		t.total.PacketsSent += t.packets
		t.total.BytesSent += uint64(t.used)
		if t.peer != nil {
			t.peer.PacketsSent += t.packets
			t.peer.BytesSent += uint64(t.used)
		}
	}
	t.room, t.used, t.packets = nil, 0, 0
}
