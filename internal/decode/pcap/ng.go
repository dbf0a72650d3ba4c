package pcap

import (
	"cmp"
	"encoding/binary"
	"fmt"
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
	input
	stats  *Stats
	order  binary.ByteOrder
	ifaces []ngInterface // of the current section
	before uint32        // interfaces in earlier sections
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

func (f *ngFile) next(fr *frame) error {
	for {
		kind, body, err := f.block()
		switch kind {
		case blockEnhanced, blockObsolete, blockSimple:
			return f.packet(fr, kind, body)
		case blockSection:
			if major := f.order.Uint16(body[4:]); major != 1 {
				return fmt.Errorf("pcapng version %d.%d is not supported", major, f.order.Uint16(body[6:]))
			}
			f.before, f.ifaces = f.before+uint32(len(f.ifaces)), nil
		case blockInterface:
			err = f.addInterface(body)
		case blockStats:
			if id := f.order.Uint32(body); id < uint32(len(f.ifaces)) {
				f.noteDrops(&f.ifaces[id], f.option(body[12:], optionIfDrop, 0)+f.option(body[12:], optionOSDrop, 0), 0)
			}
		}
		if err != nil {
			return err
		}
	}
}

// block consumes a block. It returns the body if the kind is in fixedLen.
func (f *ngFile) block() (kind uint32, body []byte, err error) {
	b, err := f.start(blockOverhead)
	switch {
	case err != nil:
		return 0, nil, err
	case be.Uint32(b) != blockSection:
	case le.Uint32(b[8:]) == byteOrderMagic:
		f.order = le
	case be.Uint32(b[8:]) == byteOrderMagic:
		f.order = be
	default:
		return 0, nil, f.damaged("a section header has no byte-order mark")
	}
	kind, length := f.order.Uint32(b), f.order.Uint32(b[4:])
	fixed, wanted := fixedLen[kind]
	skip, limit := length-4, uint32(maxSkippedBlock)
	if wanted {
		skip, limit = 8, maxRecord
	}
	switch {
	case length > limit:
		return 0, nil, f.damaged("a block claims a length of %d bytes, and the limit is %d", length, limit)
	case length%4 != 0 || int(length) < blockOverhead+fixed:
		return 0, nil, f.damaged("a block of type %d cannot have a length of %d bytes", kind, length)
	}
	b, err = f.take(int(skip), int(length-skip))
	if err != nil {
		return 0, nil, err
	}
	if again := f.order.Uint32(b[len(b)-4:]); again != length {
		return 0, nil, f.damaged("a block starts with a length of %d bytes and ends with one of %d", length, again)
	}
	return kind, b[:len(b)-4], nil
}

// option returns the number that the options in b give for a code, or else absent.
func (f *ngFile) option(b []byte, code uint16, absent uint64) uint64 {
	for len(b) >= 4 && f.order.Uint16(b) != 0 {
		n, value := int(f.order.Uint16(b[2:])), b[4:]
		switch {
		case f.order.Uint16(b) != code || n > len(value):
		case n == 1:
			return uint64(value[0])
		case n == 4:
			return uint64(f.order.Uint32(value))
		case n == 8:
			return f.order.Uint64(value)
		}
		b = value[min((n+3)&^3, len(value)):]
	}
	return absent
}

func (f *ngFile) addInterface(body []byte) error {
	const microseconds, powerOfTwo = 6, 0x80
	resolution := f.option(body[8:], optionResolution, microseconds)
	perSecond := math.Pow10(int(resolution))
	if resolution&powerOfTwo != 0 {
		perSecond = math.Ldexp(1, int(resolution-powerOfTwo))
	}
	switch {
	case len(f.ifaces) == maxInterfaces:
		return f.damaged("a section has more than %d interfaces", maxInterfaces)
	case perSecond < 1 || perSecond >= 1<<64:
		return f.damaged("an interface has the impossible time resolution %#x", resolution)
	}
	f.ifaces = append(f.ifaces, ngInterface{
		linkType: f.order.Uint16(body), snapLen: f.order.Uint32(body[4:]),
		perSecond: uint64(perSecond), offset: int64(f.option(body[8:], optionOffset, 0)),
	})
	return nil
}

func (f *ngFile) noteDrops(ifc *ngInterface, inAll, sincePrevious uint64) {
	before := max(ifc.droppedInAll, ifc.droppedBetween)
	ifc.droppedInAll = max(ifc.droppedInAll, inAll)
	ifc.droppedBetween += sincePrevious
	f.stats.Dropped += max(ifc.droppedInAll, ifc.droppedBetween) - before
}

// packet reads any of the three kinds of block that hold one.
func (f *ngFile) packet(fr *frame, kind uint32, body []byte) error {
	var id uint32
	switch kind {
	case blockEnhanced:
		id = f.order.Uint32(body)
	case blockObsolete:
		id = uint32(f.order.Uint16(body))
	}
	if id >= uint32(len(f.ifaces)) {
		return f.damaged("a packet names interface %d, and the section has %d", id, len(f.ifaces))
	}
	ifc := &f.ifaces[id]
	*fr = frame{time: f.last, order: f.order, linkType: ifc.linkType, iface: f.before + id}
	if kind == blockSimple {
		fr.untimed, fr.length = true, f.order.Uint32(body)
		fr.data = body[4:][:min(fr.length, uint32(len(body)-4), cmp.Or(ifc.snapLen, maxRecord))]
		return nil
	}
	kept, rest := f.order.Uint32(body[12:]), body[20:]
	if kept > uint32(len(rest)) {
		return f.damaged("a packet claims a length of %d bytes in a block with room for %d", kept, len(rest))
	}
	units := uint64(f.order.Uint32(body[4:]))<<32 | uint64(f.order.Uint32(body[8:]))
	hi, lo := bits.Mul64(units%ifc.perSecond, 1e9)
	nanos, _ := bits.Div64(hi, lo, ifc.perSecond)
	f.last = time.Unix(int64(units/ifc.perSecond)+ifc.offset, int64(nanos))
	fr.time, fr.data, fr.length = f.last, rest[:kept], f.order.Uint32(body[16:])
	options := rest[(kept+3)&^3:]
	fr.direction = uint8(f.option(options, optionFlags, 0) & directionMask)
	f.noteDrops(ifc, 0, f.option(options, optionDropCount, 0))
	return nil
}
