package shm

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/udpx"
)

// A queue carries trains from one writer to one reader. Its memory is a header
// and a number of chunks. The writer fills a chunk with records, and ends it
// with a jump to the next. It picks the chunk that was freed last, so the queue
// circles through as little memory as the reader's backlog allows, and the rest
// is never touched.
//
// Each side keeps its own position, and checks whatever it reads of the other's.
const (
	line       = 64 // records start on cache lines
	wordSize   = 8
	headerSize = 4096
	chunkData  = 1 << 16
	chunkSize  = chunkData + line // the last line is room for a jump
	chunks     = 130
	queueSize  = headerSize + chunks*chunkSize

	maxTrain = 65507
	// capacity holds even if no chunk is more than half full.
	capacity = (chunks - 2) * chunkData / 2
)

// A header has the shared counters, apart so that each side writes its own lines.
type header struct {
	written  atomic.Uint64 // records
	_        [2*line - 8]byte
	released atomic.Uint64 // chunks that the reader is done with
	_        [2*line - 8]byte
	asleep   atomic.Uint32 // the reader is not polling; the writer clears it and rings
	attached atomic.Uint32 // the reader has taken the queue on
}

// A word starts a record. It is the number of the next chunk with jumpBit, or
// else a train's length, its segment size, its ECN bits and its stamp.
type word uint64

const jumpBit word = 1 << 63

func trainWord(length, segment int, ecn udpx.ECN) word {
	return word(length) | word(segment)<<16 | word(ecn&udpx.CE)<<32 | word(hostStamp())<<34
}

// memory is a queue's mapping, of queueSize bytes.
type memory []byte

func (m memory) header() *header { return (*header)(unsafe.Pointer(&m[0])) }

func (m memory) word(at int) *uint64 { return (*uint64)(unsafe.Pointer(&m[at : at+wordSize][0])) }

func chunkStart(chunk int) int { return headerSize + chunk*chunkSize }

func recordSize(length int) int { return (wordSize + length + line - 1) &^ (line - 1) }

var errCorrupt = errors.New("the peer has damaged the shared queue")

// A writer is the sending side of a queue.
type writer struct {
	mem      memory
	chunk    int
	offset   int // of the next record, in chunk
	written  uint64
	released uint64
	behind   container.Ring[uint8] // chunks that we have left and the reader has not
	free     []uint8
}

func newWriter(mem memory) writer {
	w := writer{mem: mem, free: make([]uint8, 0, chunks)}
	w.behind.Grow(chunks)
	for chunk := chunks - 1; chunk > 0; chunk-- {
		w.free = append(w.free, uint8(chunk))
	}
	return w
}

// reserve lends room for datagrams of size bytes, or nil if the queue is full.
func (w *writer) reserve(size int) ([]byte, error) {
	if chunkData-w.offset-wordSize < size {
		if err := w.reclaim(); err != nil || len(w.free) == 0 {
			return nil, err
		}
		next := w.free[len(w.free)-1]
		w.free = w.free[:len(w.free)-1]
		*w.mem.word(chunkStart(w.chunk) + w.offset) = uint64(jumpBit | word(next))
		*w.behind.Push() = uint8(w.chunk)
		w.chunk, w.offset = int(next), 0
	}
	room := uint32(min(chunkData-w.offset-wordSize, maxTrain))
	room -= room % uint32(size)
	return w.mem[chunkStart(w.chunk)+w.offset+wordSize:][:room:room], nil
}

func (w *writer) reclaim() error {
	released := w.mem.header().released.Load()
	if released-w.released > uint64(w.behind.Len()) {
		return errCorrupt
	}
	for ; w.released != released; w.released++ {
		w.free = append(w.free, *w.behind.At(0))
		w.behind.Pop()
	}
	return nil
}

// commit publishes the train in the room last reserved.
func (w *writer) commit(length, segment int, ecn udpx.ECN) {
	*w.mem.word(chunkStart(w.chunk) + w.offset) = uint64(trainWord(length, segment, ecn))
	w.offset += recordSize(length)
	w.written++
	w.mem.header().written.Store(w.written)
}

// mustRing reports, once for each sleep, that the reader needs waking.
func (w *writer) mustRing() bool {
	asleep := &w.mem.header().asleep
	return asleep.Load() != 0 && asleep.Swap(0) != 0
}

// A reader is the receiving side of a queue.
type reader struct {
	mem    memory
	chunk  int
	offset int
	read   uint64
	left   uint64 // chunks
}

// backlog returns how many records wait.
func (r *reader) backlog() uint64 { return r.mem.header().written.Load() - r.read }

// next lends the oldest record, of which there must be one, until release.
func (r *reader) next(p *udpx.Packet) error {
	w := r.word()
	if w&jumpBit != 0 {
		if w&^jumpBit >= chunks {
			return errCorrupt
		}
		r.chunk, r.offset = int(w&^jumpBit), 0
		r.left++
		w = r.word()
	}
	length, segment := int(uint16(w)), int(uint16(w>>16))
	if w&jumpBit != 0 || segment == 0 || length > maxTrain || r.offset+wordSize+length > chunkData {
		return errCorrupt
	}
	if segment >= length {
		segment = 0
	}
	p.Data = r.mem[chunkStart(r.chunk)+r.offset+wordSize:][:length:length]
	p.Segment, p.ECN, p.Age = segment, udpx.ECN(w>>32)&udpx.CE, stamp(w>>34).age()
	r.offset += recordSize(length)
	r.read++
	return nil
}

// word loads atomically, so that what is checked is what is used.
func (r *reader) word() word {
	return word(atomic.LoadUint64(r.mem.word(chunkStart(r.chunk) + r.offset)))
}

// release gives back what next has lent.
func (r *reader) release() {
	if released := &r.mem.header().released; released.Load() != r.left {
		released.Store(r.left)
	}
}

// sleep asks the writer to ring, and reports whether the queue is empty. The
// writer publishes and then looks at the flag, so one of the two sees the other.
func (r *reader) sleep() bool {
	r.mem.header().asleep.Store(1)
	return r.backlog() == 0
}

func (r *reader) wake() { r.mem.header().asleep.Store(0) }

// A stamp says when a record was written. Without it the time that a busy
// reader leaves a record waiting would look like a queue in the network.
//
// It is the low bits of the host's monotonic clock, in units of stampUnit, or
// zero for none.
type stamp uint32

const (
	stampUnit = 1024 * time.Nanosecond
	stampMask = 1<<29 - 1
	// maxAge bounds what is believed: the writer's clock may be in another
	// time namespace, or the writer may lie.
	maxAge = time.Second
)

// hostOffset turns the process's clock into the host's, with no system call.
var hostOffset = func() time.Duration {
	// The tightest of a few tries, in case one is interrupted.
	offset := -time.Duration(clock.Never)
	for range 4 {
		var t unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &t) // every kernel has this clock
		offset = max(offset, clock.Instant(t.Nano()).Sub(clock.Now()))
	}
	return offset
}()

func hostStamp() stamp {
	return stamp(time.Duration(clock.Now().Add(hostOffset))/stampUnit) & stampMask
}

// age returns how long ago s was, or zero if it cannot tell.
func (s stamp) age() time.Duration {
	if age := time.Duration((hostStamp()-s)&stampMask) * stampUnit; s != 0 && age <= maxAge {
		return age
	}
	return 0
}
