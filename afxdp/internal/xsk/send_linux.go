package xsk

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

const (
	// payloadAt is where a payload starts in its chunk: on a cache line, with
	// room before it for the headers and the metadata.
	payloadAt = 128

	// metadataLen is the size of the part of struct xsk_tx_metadata that asks
	// for a checksum. It lies just before the frame.
	metadataLen = 16

	// minFrame is Ethernet's shortest frame. Not every driver pads to it.
	minFrame = 60
)

// A sender is the sending side of a port. It uses one queue, which keeps its
// frames in order.
type sender struct {
	queue  int
	place  int // among the senders on that queue
	socket *socket
	free   []uint64 // chunks
}

func newSender(cfg *Config, port int) sender {
	s := sender{queue: port % cfg.TxQueues, place: port / cfg.TxQueues}
	s.free = make([]uint64, txChunks)
	for i := range s.free {
		s.free[i] = uint64((cfg.RxChunks() + s.place*txChunks + i) * cfg.Chunk)
	}
	return s
}

// Room returns how many frames with payloads of size bytes can be queued, up to
// the number wanted.
func (p *Port) Room(size, wanted int) int {
	parts := 1
	if perChunk := p.pool.cfg.Chunk - payloadAt; size > perChunk {
		parts = (size + perChunk - 1) / perChunk
	}
	if len(p.tx.free) >= wanted*parts {
		return wanted
	}
	p.reclaim()
	return min(wanted, len(p.tx.free)/parts)
}

// OffloadsChecksum reports whether Queue can leave a checksum to the device.
func (p *Port) OffloadsChecksum() bool { return p.pool.cfg.ChecksumOffload }

// Queue copies a frame to the transmit ring, which has room for it. The headers
// end with UDP's. If offload is set, the device finishes the UDP checksum.
func (p *Port) Queue(headers, payload []byte, offload bool) {
	s := p.tx.socket
	start, options := payloadAt-len(headers), uint32(0)
	addr, chunk := p.takeChunk()
	copy(chunk[start:], headers)
	if offload {
		requestChecksum(chunk[start-metadataLen:start], len(headers))
		options = unix.XDP_TX_METADATA
		p.stats.offloaded++
	}
	if len(headers)+len(payload) < minFrame {
		clear(chunk[payloadAt : start+minFrame])
		copy(chunk[payloadAt:], payload)
		s.ring.put(unix.XDPDesc{Addr: addr + uint64(start), Len: minFrame, Options: options})
		return
	}
	for {
		n := copy(chunk[payloadAt:], payload)
		payload = payload[n:]
		part := unix.XDPDesc{Addr: addr + uint64(start), Len: uint32(payloadAt - start + n), Options: options}
		if len(payload) == 0 {
			s.ring.put(part)
			return
		}
		part.Options |= unix.XDP_PKT_CONTD
		s.ring.put(part)
		addr, chunk = p.takeChunk()
		start, options = payloadAt, 0
	}
}

func (p *Port) takeChunk() (addr uint64, chunk []byte) {
	last := len(p.tx.free) - 1
	addr = p.tx.free[last]
	p.tx.free = p.tx.free[:last]
	return addr, p.tx.socket.queue.mem[addr:][:p.pool.cfg.Chunk]
}

// requestChecksum writes a struct xsk_tx_metadata for a frame whose UDP header
// ends at udpEnd.
func requestChecksum(metadata []byte, udpEnd int) {
	const udpLen, checksumAt = 8, 6
	clear(metadata)
	binary.NativeEndian.PutUint64(metadata, unix.XDP_TXMD_FLAGS_CHECKSUM)
	binary.NativeEndian.PutUint16(metadata[8:], uint16(udpEnd-udpLen))
	binary.NativeEndian.PutUint16(metadata[10:], checksumAt)
}

// reclaim takes back the port's chunks that have been sent. The completion ring
// also has those of the queue's other senders, which it sets aside for them.
func (p *Port) reclaim() {
	cfg, q := &p.pool.cfg, p.tx.socket.queue
	base, share := uint64(cfg.RxChunks()*cfg.Chunk), uint64(txChunks*cfg.Chunk)
	q.doneMu.Lock()
	defer q.doneMu.Unlock()
	for range q.done.ready() {
		addr := q.done.peek(0)
		q.done.next++
		place := (addr - base) / share
		q.completed[place] = append(q.completed[place], p.pool.chunkOf(addr))
	}
	q.done.release()
	p.tx.free = append(p.tx.free, q.completed[p.tx.place]...)
	q.completed[p.tx.place] = q.completed[p.tx.place][:0]
}

// InFlight returns how many of the port's transmit chunks the kernel has.
func (p *Port) InFlight() int {
	p.reclaim()
	return txChunks - len(p.tx.free)
}

// Unsent reports whether the kernel has yet to take some queued frames.
func (p *Port) Unsent() bool { return p.tx.socket.ring.unread() > 0 }

// Send starts the transmission of the queued frames. After an error they stay
// queued: EAGAIN says that the device is busy, ENETDOWN that it is down, and
// ENXIO that it is gone.
func (p *Port) Send() unix.Errno {
	p.tx.socket.ring.publish()
	s, zeroCopy := p.tx.socket, p.pool.cfg.ZeroCopy
	if zeroCopy && !s.ring.needsWakeup() {
		return 0
	}
	// In copy mode one call takes a limited batch, and stops at a frame that
	// the device drops. It is repeated only if it took some, so the loop ends.
	for {
		p.stats.kicks++
		waiting := s.ring.unread()
		errno := s.kick(unix.SYS_SENDTO)
		switch {
		case errno == 0:
		case errno == unix.EBUSY && !zeroCopy:
			p.stats.dropped++
			continue
		case errno == unix.EAGAIN && !zeroCopy && s.ring.unread() < waiting:
			continue
		case errno == unix.EAGAIN:
			p.stats.busy++
		case errno == unix.ENETDOWN:
			p.stats.down++
		default:
			p.stats.failed++
		}
		return errno
	}
}
