package native

import (
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A bodyKey names a body in one direction of a session.
type bodyKey struct {
	stream wire.Stream
	id     unit.Offset // of the Grant or the Read that asked for it
}

// An outBody is a large message, a large unordered write or the answer to a large read, on its way out.
type outBody struct {
	container.Flow[unit.Offset]
	bodyKey
	end    unit.Offset
	serial uint32 // changes when it is dropped, which voids every bodyRef

	// Its bytes come from buffers, which start at buffersAt, or else from source.
	buffers   *channel.Buffers // a message's, or frozen
	buffersAt unit.Offset
	source    channel.Source  // of a read
	frozen    channel.Buffers // a copy of the end of a read; see freezeLastRead

	sentInTurn unit.Bytes // since it came to the front
	inResends  bool
	unordered  bool
}

func (b *outBody) isOrderedRead() bool { return b.stream == wire.ReadBody && !b.unordered }

// recycle empties b for another use, and keeps its memory.
func (b *outBody) recycle() {
	b.frozen.Reset()
	b.Reset()
	b.serial++
	b.buffers, b.buffersAt, b.source = nil, 0, nil
	b.sentInTurn, b.inResends = 0, false
}

// read fills data from an offset. It fails only for a read whose region has closed.
func (b *outBody) read(data []byte, at unit.Offset) wire.Status {
	if b.buffers == nil {
		return b.source.Get(data, uint64(at))
	}
	b.buffers.Get(data, uint64(at-b.buffersAt))
	return wire.OK
}

// A bodyRef points to an outBody that may since have been reused.
type bodyRef struct {
	body   *outBody
	serial uint32
}

// get returns the body, or nil if it has been dropped.
func (r bodyRef) get() *outBody {
	if r.body != nil && r.body.serial == r.serial {
		return r.body
	}
	return nil
}
