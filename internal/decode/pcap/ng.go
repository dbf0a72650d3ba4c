package pcap

import (
	"encoding/binary"
	"fmt"
	"iter"
	"math"
	"math/bits"
	"time"
)

const (
	blockSection   = 0x0a0d0d0a
	blockInterface = 1
	blockObsolete  = 2
	blockSimple    = 3
	blockStats     = 5
	blockEnhanced  = 6

	byteOrderMagic = 0x1a2b3c4d
	blockOverhead  = 12 // the type, and the length at both ends

	// Each kind of block numbers its own options.
	optionResolution = 9  // if_tsresol
	optionOffset     = 14 // if_tsoffset
	optionFlags      = 2  // epb_flags, and the obsolete block's pack_flags
	optionDropCount  = 4  // epb_dropcount
	optionIfDrop     = 5  // isb_ifdrop
	optionOSDrop     = 7  // isb_osdrop

	directionMask = 3 // in optionFlags

	maxSkippedBlock = 128 << 20
	maxInterfaces   = 1 << 16
)

// fixedLen has the size of the fixed fields of each block that matters to us.
var fixedLen = map[uint32]int{
	blockSection: 16, blockInterface: 8, blockObsolete: 20, blockSimple: 4, blockStats: 12, blockEnhanced: 20,
}

// An ngFile reads the pcapng format, as draft-ietf-opsawg-pcapng gives it.
type ngFile struct {
	in     *input
	stats  *Stats
	order  binary.ByteOrder
	ifaces []ngInterface // of the current section
	before uint32        // interfaces in earlier sections
	at     int64         // where the current block starts
	last   time.Time     // stands in for the time that simple blocks lack
}

type ngInterface struct {
	linkType  uint16
	snapLen   uint32
	perSecond uint64 // timestamp units
	offset    int64  // seconds

	// Statistics blocks give a running total of drops, and packet blocks give
	// the drops since the packet before. A file may have both for the same drops.
	droppedInAll, droppedBetween uint64
}

func (i *ngInterface) dropped() uint64 { return max(i.droppedInAll, i.droppedBetween) }

func (f *ngFile) next(fr *frame) error {
	for {
		kind, body, err := f.block()
		if err != nil {
			return err
		}
		switch kind {
		case blockEnhanced:
			return f.packet(fr, f.order.Uint32(body), body)
		case blockObsolete:
			return f.packet(fr, uint32(f.order.Uint16(body)), body)
		case blockSimple:
			return f.simplePacket(fr, body)
		case blockSection:
			err = f.section(body)
		case blockInterface:
			err = f.addInterface(body)
		case blockStats:
			f.countDrops(body)
		}
		if err != nil {
			return err
		}
	}
}

// block consumes a block. It returns the body if the kind is in fixedLen.
func (f *ngFile) block() (kind uint32, body []byte, err error) {
	f.at = f.in.offset
	b, err := f.in.start(blockOverhead)
	if err != nil {
		return 0, nil, err
	}
	if be.Uint32(b) == blockSection {
		switch {
		case le.Uint32(b[8:]) == byteOrderMagic:
			f.order = le
		case be.Uint32(b[8:]) == byteOrderMagic:
			f.order = be
		default:
			return 0, nil, damaged(f.at, "a section header has no byte-order mark")
		}
	}
	kind, length := f.order.Uint32(b), f.order.Uint32(b[4:])
	fixed, wanted := fixedLen[kind]
	limit := uint32(maxSkippedBlock)
	if wanted {
		limit = maxRecord
	}
	switch {
	case length > limit:
		return 0, nil, damaged(f.at, "a block claims a length of %d bytes, and the limit is %d", length, limit)
	case length%4 != 0 || int(length) < blockOverhead+fixed:
		return 0, nil, damaged(f.at, "a block of type %d cannot have a length of %d bytes", kind, length)
	case wanted:
		b, err = f.in.take(int(length))
		if err == nil {
			body = b[8 : length-4]
		}
	default:
		err = f.in.skip(int(length) - 4)
		if err == nil {
			b, err = f.in.take(4)
		}
	}
	if err != nil {
		return 0, nil, err
	}
	if again := f.order.Uint32(b[len(b)-4:]); again != length {
		return 0, nil, damaged(f.at, "a block starts with a length of %d bytes and ends with one of %d", length, again)
	}
	return kind, body, nil
}

func (f *ngFile) section(body []byte) error {
	if major := f.order.Uint16(body[4:]); major != 1 {
		return fmt.Errorf("pcapng version %d.%d is not supported", major, f.order.Uint16(body[6:]))
	}
	f.before += uint32(len(f.ifaces))
	f.ifaces = f.ifaces[:0]
	return nil
}

// options yields the code and value of each whole option in b.
func (f *ngFile) options(b []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= 4 {
			code, n := f.order.Uint16(b), int(f.order.Uint16(b[2:]))
			if code == 0 || 4+n > len(b) || !yield(code, b[4:4+n]) {
				return
			}
			b = b[min(4+(n+3)&^3, len(b)):]
		}
	}
}

func (f *ngFile) addInterface(body []byte) error {
	if len(f.ifaces) == maxInterfaces {
		return damaged(f.at, "a section has more than %d interfaces", maxInterfaces)
	}
	ifc := ngInterface{linkType: f.order.Uint16(body), snapLen: f.order.Uint32(body[4:]), perSecond: 1e6}
	for code, v := range f.options(body[8:]) {
		switch {
		case code == optionResolution && len(v) == 1:
			ifc.perSecond = unitsPerSecond(v[0])
			if ifc.perSecond == 0 {
				return damaged(f.at, "an interface has the impossible time resolution %#x", v[0])
			}
		case code == optionOffset && len(v) == 8:
			ifc.offset = int64(f.order.Uint64(v))
		}
	}
	f.ifaces = append(f.ifaces, ifc)
	return nil
}

// unitsPerSecond decodes a resolution, or returns 0 if it overflows.
func unitsPerSecond(resolution byte) uint64 {
	if resolution&0x80 != 0 {
		return 1 << (resolution & 0x7f)
	}
	if resolution > 19 {
		return 0
	}
	return uint64(math.Pow10(int(resolution)))
}

// countDrops reads a statistics block, whose counts run from the start of the capture.
func (f *ngFile) countDrops(body []byte) {
	id := f.order.Uint32(body)
	if id >= uint32(len(f.ifaces)) {
		return
	}
	var total uint64
	for code, v := range f.options(body[12:]) {
		if (code == optionIfDrop || code == optionOSDrop) && len(v) == 8 {
			total += f.order.Uint64(v)
		}
	}
	f.noteDrops(&f.ifaces[id], total, 0)
}

func (f *ngFile) noteDrops(ifc *ngInterface, inAll, sincePrevious uint64) {
	before := ifc.dropped()
	ifc.droppedInAll = max(ifc.droppedInAll, inAll)
	ifc.droppedBetween += sincePrevious
	f.stats.Dropped += ifc.dropped() - before
}

func (f *ngFile) packet(fr *frame, id uint32, body []byte) error {
	if err := f.fill(fr, id, body[20:], f.order.Uint32(body[12:]), f.order.Uint32(body[16:])); err != nil {
		return err
	}
	ifc := &f.ifaces[id]
	units := uint64(f.order.Uint32(body[4:]))<<32 | uint64(f.order.Uint32(body[8:]))
	hi, lo := bits.Mul64(units%ifc.perSecond, 1e9)
	nanos, _ := bits.Div64(hi, lo, ifc.perSecond)
	f.last = time.Unix(int64(units/ifc.perSecond)+ifc.offset, int64(nanos))
	fr.time = f.last
	for code, v := range f.options(body[20+(len(fr.data)+3)&^3:]) {
		switch {
		case code == optionFlags && len(v) == 4:
			fr.direction = uint8(f.order.Uint32(v) & directionMask)
		case code == optionDropCount && len(v) == 8:
			f.noteDrops(ifc, 0, f.order.Uint64(v))
		}
	}
	return nil
}

func (f *ngFile) simplePacket(fr *frame, body []byte) error {
	length := f.order.Uint32(body)
	kept := min(length, uint32(len(body)-4))
	if len(f.ifaces) > 0 && f.ifaces[0].snapLen != 0 {
		kept = min(kept, f.ifaces[0].snapLen)
	}
	err := f.fill(fr, 0, body[4:], kept, length)
	fr.untimed = true
	return err
}

func (f *ngFile) fill(fr *frame, id uint32, data []byte, kept, length uint32) error {
	switch {
	case id >= uint32(len(f.ifaces)):
		return damaged(f.at, "a packet names interface %d, and the section has %d", id, len(f.ifaces))
	case kept > uint32(len(data)):
		return damaged(f.at, "a packet claims a length of %d bytes in a block with room for %d", kept, len(data))
	}
	*fr = frame{
		time: f.last, order: f.order, linkType: f.ifaces[id].linkType, iface: f.before + id,
		data: data[:kept], length: int(min(max(length, kept), maxRecord)),
	}
	return nil
}
