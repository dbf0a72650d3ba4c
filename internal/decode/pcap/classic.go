package pcap

import (
	"encoding/binary"
	"fmt"
	"time"
)

const (
	magicMicros = 0xa1b2c3d4
	magicNanos  = 0xa1b23c4d

	fileHeaderLen   = 24
	recordHeaderLen = 16

	// Some writers leave a link header out of the original length.
	lengthSlack = 64
)

// A classicFile reads the pcap format.
type classicFile struct {
	in       *input
	order    binary.ByteOrder
	tick     time.Duration
	linkType uint16
}

func isClassic(b []byte) bool {
	l, m := le.Uint32(b), be.Uint32(b)
	return l == magicMicros || l == magicNanos || m == magicMicros || m == magicNanos
}

func (f *classicFile) readHeader() error {
	b, err := f.in.take(fileHeaderLen)
	if err != nil {
		return err
	}
	f.order, f.tick = le, time.Microsecond
	if b[0] == magicMicros>>24 {
		f.order = be
	}
	if f.order.Uint32(b) == magicNanos {
		f.tick = time.Nanosecond
	}
	if major := f.order.Uint16(b[4:]); major != 2 {
		return fmt.Errorf("pcap version %d.%d is not supported", major, f.order.Uint16(b[6:]))
	}
	f.linkType = uint16(f.order.Uint32(b[20:])) // the upper bits describe a frame check sequence
	return nil
}

func (f *classicFile) next(fr *frame) error {
	b, err := f.in.start(recordHeaderLen)
	// Files joined by cat have a file header where a record would start.
	for err == nil && isClassic(b) {
		err = f.readHeader()
		if err == nil {
			b, err = f.in.start(recordHeaderLen)
		}
	}
	if err != nil {
		return err
	}
	when := time.Unix(int64(f.order.Uint32(b)), int64(f.order.Uint32(b[4:]))*int64(f.tick))
	kept, length := int64(f.order.Uint32(b[8:])), int64(f.order.Uint32(b[12:]))
	switch {
	case kept > maxRecord-recordHeaderLen:
		return damaged(f.in.offset, "a record claims a length of %d bytes, and the limit is %d", kept, maxRecord-recordHeaderLen)
	case kept > length+lengthSlack:
		return damaged(f.in.offset, "a record claims a length of %d bytes for a packet of %d", kept, length)
	}
	b, err = f.in.take(recordHeaderLen + int(kept))
	if err != nil {
		return err
	}
	*fr = frame{time: when, order: f.order, linkType: f.linkType, data: b[recordHeaderLen:], length: int(min(max(length, kept), maxRecord))}
	return nil
}
