package native

import (
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// An inBody is an announced message, a large unordered write or the answer to a
// large read. Its chunks go straight to their place, in any order.
type inBody struct {
	bodyKey
	end unit.Offset // zero while it is not expected
	got container.Coverage[unit.Offset]

	announceID unit.Offset  // of a message or write
	sink       channel.Sink // likewise
	isWrite    bool
	read       *channel.Op
}

func (b *inBody) isExpected() bool { return b.end > 0 }

func (b *inBody) put(data []byte, offset uint64) {
	if b.read == nil {
		b.sink.Put(data, offset)
	} else {
		b.read.Dst.Put(data, offset)
	}
}

// expectedBodies are the bodies that the peer has been asked for.
type expectedBodies struct {
	byKey  map[bodyKey]*inBody
	latest *inBody // the last that find returned, since chunks come in runs
}

// maxBodyGaps bounds what a peer can make us remember about one body.
const maxBodyGaps = 4096

func (e *expectedBodies) any() bool { return len(e.byKey) > 0 }

// add makes b take the chunks that carry key, starting from nothing.
func (e *expectedBodies) add(b *inBody, key bodyKey, size uint64) {
	if e.byKey == nil {
		e.byKey = make(map[bodyKey]*inBody)
	}
	b.bodyKey, b.end = key, unit.Offset(size)
	b.got.Reset()
	e.byKey[key] = b
}

// remove has b's chunks ignored from now on.
func (e *expectedBodies) remove(b *inBody) {
	if b.isExpected() {
		delete(e.byKey, b.bodyKey)
		b.end, e.latest = 0, nil
	}
}

// recycle removes b and returns it to the pool.
func (e *expectedBodies) recycle(pool *container.Pool[inBody], b *inBody) {
	e.remove(b)
	b.sink, b.read, b.isWrite = nil, nil, false
	pool.Put(b)
}

// find returns the body that a chunk belongs to, or nil if that has ended.
func (e *expectedBodies) find(k *wire.Chunk) *inBody {
	if key := (bodyKey{k.Stream, unit.Offset(k.ID)}); e.latest == nil || e.latest.bodyKey != key {
		e.latest = e.byKey[key]
	}
	return e.latest
}

func (e *expectedBodies) hasRoom(k *wire.Chunk) bool {
	b := e.find(k)
	return b == nil || len(b.got.Above) < maxBodyGaps || unit.Offset(k.Offset) <= b.got.Base
}
