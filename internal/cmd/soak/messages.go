package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// A tag is one of these, with the sender's number.
const (
	anySizeTag  = 1 << 32
	injectedTag = 2 << 32
)

// Messages go in batches of this many, which have a bit each in an outcome.
const batchSize = 8

// A header starts each message. The noise that follows is picked by its checksum.
type header struct {
	Life, Batch uint64
	Index       uint8
	Len         uint32
	Earlier     outcome // of the latest batch in which anything succeeded
}

// An outcome is what the sender was told of a batch.
type outcome struct {
	Batch           uint64
	Arrived, Unsent uint8
}

var headerLen = binary.Size(header{})

func bodyOf(head []byte, n uint32) []byte { return cut(uint64(crc32.ChecksumIEEE(head)), int(n)) }

type sender struct {
	tag     uint64
	batch   uint64
	earlier outcome
}

func (x *sender) round(s *stream) bool {
	x.batch++
	ops := make([]rxd.Op, batchSize)
	for i := range ops {
		flags, limit := rxd.Tagged|rxd.HasData, maxSize-headerLen
		if x.tag&injectedTag != 0 {
			flags, limit = flags|rxd.Inject, s.ep.Info().MaxInject-headerLen
		}
		if i == batchSize-1 {
			flags |= rxd.DeliveryComplete // which keeps us from running ahead of the receiver
		}
		h := header{s.Seed, x.batch, uint8(i), uint32(s.size(limit)), x.earlier}
		head, _ := binary.Append(nil, binary.LittleEndian, h)
		ops[i] = rxd.Op{Kind: rxd.OpSend, Flags: flags, Tag: x.tag, Data: x.batch, Bufs: [][]byte{head, bodyOf(head, h.Len)}}
	}
	entries, clean := s.run(s.ep.Post, ops...)
	o := outcome{Batch: x.batch}
	for i, e := range entries {
		if e.Err == nil {
			o.Arrived |= 1 << i
		} else if errors.Is(e.Err, rxd.ErrNotSent) {
			o.Unsent |= 1 << i
		}
	}
	if o.Arrived != 0 {
		x.earlier = o
	}
	return clean
}

// A ledger holds what a receiver got against what the sender was told. Any batch
// with a success has a message that vouches for the previous such batch, so no
// success goes unchecked but those of a process's last moments.
type ledger struct {
	ordered bool
	last    header
	first   uint64           // an earlier life of ours may have had part of this batch
	got     map[uint64]uint8 // by batch, from the latest that was vouched for
}

func (l *ledger) record(h header) error {
	if l.got == nil || h.Life != l.last.Life {
		l.got, l.first, l.last = make(map[uint64]uint8), h.Batch, header{}
	}
	switch o, got := h.Earlier, l.got[h.Earlier.Batch]; {
	case l.got[h.Batch]&(1<<h.Index) != 0:
		return fmt.Errorf("message %d.%d came twice", h.Batch, h.Index)
	case h.Batch < l.last.Batch || l.ordered && h.Batch == l.last.Batch && h.Index < l.last.Index:
		return fmt.Errorf("message %d.%d came after %d.%d", h.Batch, h.Index, l.last.Batch, l.last.Index)
	case o.Batch > l.first && o.Arrived&^got != 0:
		return fmt.Errorf("messages %08b of batch %d succeeded and never came", o.Arrived&^got, o.Batch)
	case o.Unsent&got != 0:
		return fmt.Errorf("messages %08b of batch %d came although they failed with ErrNotSent", o.Unsent&got, o.Batch)
	}
	maps.DeleteFunc(l.got, func(batch uint64, _ uint8) bool { return batch < h.Earlier.Batch })
	l.got[h.Batch] |= 1 << h.Index
	l.last = h
	return nil
}

func (s *stream) accept(l *ledger, message []byte, data uint64) {
	var h header
	if _, err := binary.Decode(message, binary.LittleEndian, &h); err != nil || h.Len > maxSize || h.Batch != data {
		s.fatalf("a message of %d bytes has the header %+v and the data %d", len(message), h, data)
	}
	s.wantSame("a message", message[headerLen:], bodyOf(message[:headerLen], h.Len))
	s.check(l.record(h))
	s.succeeded(nil)
}

// receiveSingly takes one message at a time, each in a way picked at random.
func (s *stream) receiveSingly(tag uint64) {
	l, buf := ledger{ordered: true}, make([]byte, maxSize)
	for {
		op := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, ID: tag}
		wait := patience
		switch s.rng.IntN(6) {
		case 0:
			op.Flags |= rxd.Alloc
		case 1:
			at := s.size(maxSize)
			op.Bufs = [][]byte{buf[:at], buf[at:]}
		case 2:
			op.Buf, wait = buf, time.Duration(s.rng.IntN(500))*time.Microsecond
		case 3:
			op.Buf, op.Tag, op.Ignore = buf, tag|0xff00, 0xff00
		case 4:
			op.Buf, op.Peer = buf, s.peer
		case 5:
			peek := op
			peek.Flags |= rxd.Peek | rxd.Claim
			_, _ = s.ep.Do(context.Background(), peek) // if it finds none, so will the claim
			op.Buf, op.Flags = buf, op.Flags|rxd.Claim
		}
		ctx, cancel := context.WithTimeout(context.Background(), wait)
		e, err := s.ep.Do(ctx, op)
		cancel()
		switch {
		case errors.Is(err, rxd.ErrCanceled), errors.Is(err, rxd.ErrNoMessage):
		case err != nil:
			s.succeeded(err)
		case e.Peer != s.peer:
			s.fatalf("a message came from %v", e.From)
		case op.Bufs != nil:
			s.accept(&l, buf[:e.Len], e.Data)
		default:
			s.accept(&l, e.Buf, e.Data)
		}
	}
}

// receiveMany keeps a MultiRecv buffer posted, whose messages may complete in any order.
func (s *stream) receiveMany(tag uint64) {
	var l ledger
	for buf := make([]byte, 64<<10); ; {
		_, err := s.ep.Post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.MultiRecv, Tag: tag, Buf: buf, Context: s})
		s.check(err)
		for more := true; more; {
			e := <-s.entries
			more = e.Flags&rxd.More != 0
			s.check(e.Err)
			if e.Flags&rxd.Recv != 0 {
				s.accept(&l, e.Buf, e.Data)
			}
		}
	}
}
