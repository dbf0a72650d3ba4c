package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// An inBody is an announced message, or the answer to a large read. Its chunks
// go straight to their place, in any order.
type inBody struct {
	bodyKey
	size uint64 // zero while a message has not been asked for
	got  coverage

	announce uint64 // a message's record id
	sink     channel.Sink
	read     *channel.Op
}

// maxBodyGaps bounds what a peer can make us remember about one body.
const maxBodyGaps = 4096

// RequestBody implements channel.Conn.
func (c *conn) RequestBody(id, n uint64) bool {
	b := c.announced[id]
	if b == nil {
		return false
	}
	c.unlist(b)
	if n > 0 {
		c.list(b, bodyKey{wire.MessageBody, c.controlOut.end}, n)
	}
	c.pushRecord(&c.controlOut, &wire.Op{Kind: wire.Grant, Len: n}, id)
	return true
}

func (c *conn) expectRead(op *channel.Op) {
	b := c.ch.inbound.Get()
	b.read = op
	c.list(b, bodyKey{wire.ReadBody, op.Pos}, op.Len)
}

// list makes b take the chunks that carry key.
func (c *conn) list(b *inBody, key bodyKey, size uint64) {
	if c.arriving == nil {
		c.arriving = make(map[bodyKey]*inBody)
	}
	b.bodyKey, b.size = key, size
	b.got = coverage{above: b.got.above[:0]}
	c.arriving[key] = b
}

func (c *conn) unlist(b *inBody) {
	if b.size > 0 {
		delete(c.arriving, b.bodyKey)
		b.size, c.lastArriving = 0, nil
	}
}

func (c *conn) release(b *inBody) {
	c.unlist(b)
	b.sink, b.read = nil, nil
	c.ch.inbound.Put(b)
}

func (c *conn) dropInbound(key bodyKey) {
	if b := c.arriving[key]; b != nil {
		c.release(b)
	}
}

// forgetAnnounce drops an announced message and returns its sink, if it had one.
func (c *conn) forgetAnnounce(id uint64) channel.Sink {
	b := c.announced[id]
	if b == nil {
		return nil
	}
	sink := b.sink
	delete(c.announced, id)
	c.release(b)
	return sink
}

// findBody returns the body that a chunk belongs to, or nil if that has ended.
func (c *conn) findBody(k *wire.Chunk) *inBody {
	if key := (bodyKey{k.Stream, k.ID}); c.lastArriving == nil || c.lastArriving.bodyKey != key {
		c.lastArriving = c.arriving[key]
	}
	return c.lastArriving
}

func (c *conn) canTakeBody(k *wire.Chunk) bool {
	b := c.findBody(k)
	return b == nil || len(b.got.above) < maxBodyGaps || k.Offset <= b.got.base
}

func (c *conn) receiveBody(k *wire.Chunk) error {
	b := c.findBody(k)
	if b == nil {
		return nil
	}
	end := k.Offset + uint64(k.Len)
	switch {
	case end > b.size:
		return errors.New("bytes beyond the end of a body")
	case b.read == nil:
		b.sink.Put(k.Data, k.Offset)
	default:
		b.read.Dst.Put(k.Data, k.Offset)
	}
	if b.got.add(k.Offset, end); b.got.base < b.size {
		return nil
	}
	if b.read != nil {
		c.finish(b.read, nil)
	} else {
		c.forgetAnnounce(b.announce).Finish(true)
	}
	return nil
}
