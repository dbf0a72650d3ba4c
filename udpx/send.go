package udpx

import (
	"fmt"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/container"
)

// sendRetry is how often a full link is tried while no receive is posted.
const sendRetry = 200 * time.Microsecond

// A send is a datagram that has been copied to the link, which has yet to say
// whether it left.
type send struct {
	id       uint64
	context  any
	peer     av.Addr
	size     int
	injected bool
	err      error
}

// sends is the sending side of an endpoint.
type sends struct {
	direction
	maxDatagram int
	onFailure   func(Failure) // posts.trainFailed, bound once

	// Sends are numbered in order. A train's token is the number of its first
	// send, shifted, plus how many it has.
	waiting container.Ring[send]
	first   uint64 // the number of waiting.At(0)

	// The train being built.
	peer  av.Addr
	route Route
	room  []byte
	used  int
	size  int
	count int
}

const tokenShift = 16

// PostSend sends each message as one datagram. It returns how many it
// accepted, and an error about the next. It never blocks: the error is
// [ErrAgain] when TxDepth is reached or the link is full.
//
// Each accepted message gets one entry on TxCQ. Success means that it left this
// endpoint, not that it arrived. Consecutive messages of one size to one peer
// leave as a train, which fails as a whole.
func (e *Endpoint) PostSend(msgs ...Msg) (n int, err error) {
	p := e.posts
	if p == nil {
		return 0, postError("send", errBurst)
	}
	p.engine.Lock()
	for n < len(msgs) && err == nil {
		m := &msgs[n]
		var room []byte
		err = p.admits(&p.tx.direction, m)
		if err == nil {
			room, err = p.place(send{id: m.ID, context: m.Context, peer: m.Peer, size: m.size()})
		}
		if err == nil {
			room = room[copy(room, m.Buf):]
			for _, b := range m.Bufs {
				room = room[copy(room, b):]
			}
			p.tx.accepted++
			n++
		}
	}
	if p.tx.waiting.Len() > 0 {
		p.flush()
	}
	p.unlock(p.tx.waiting.Len() > 0)
	return n, postError("send", err)
}

// Inject sends b as one datagram and makes no entry, so b is the caller's
// again on return. It never blocks: the error is [ErrAgain] when the link is
// full. If the link refuses the datagram at once, Inject returns why; a later
// refusal is only counted in Stats.
func (e *Endpoint) Inject(to av.Addr, b []byte) error {
	p := e.posts
	if p == nil {
		return postError("inject", errBurst)
	}
	p.engine.Lock()
	room, err := p.place(send{peer: to, size: len(b), injected: true})
	if err == nil {
		copy(room, b)
		p.commit()
		pending := p.link.Flush(p.tx.onFailure)
		err = p.tx.waiting.At(p.tx.waiting.Len() - 1).err
		if !pending {
			p.finishSends(nil)
		}
	}
	p.unlock(p.tx.waiting.Len() > 0)
	return postError("inject", err)
}

// place accepts s and returns the room for its bytes.
func (p *posts) place(s send) ([]byte, error) {
	tx := &p.tx
	if p.err != nil {
		return nil, p.err
	}
	if s.size > tx.maxDatagram {
		return nil, fmt.Errorf("%w: %d bytes, and a datagram holds %d", ErrTooLarge, s.size, tx.maxDatagram)
	}
	joins := tx.count > 0 && tx.count < 1<<tokenShift-1 && s.peer == tx.peer && s.size == tx.size && s.size > 0
	if !joins || len(tx.room)-tx.used < s.size {
		to, known := p.table.Lookup(uint64(s.peer))
		switch {
		case s.peer == av.Any:
			return nil, errNoPeer
		case !known:
			return nil, fmt.Errorf("Msg.Peer %d: %w", s.peer, av.ErrUnknown)
		}
		p.commit()
		tx.peer, tx.route, tx.size = s.peer, Route{Peer: to.Addr}, s.size
		tx.room = p.link.Reserve(&tx.route, max(s.size, 1))
		if tx.room == nil {
			p.flush()
			tx.room = p.link.Reserve(&tx.route, max(s.size, 1))
			if tx.room == nil {
				return nil, ErrAgain
			}
		}
	}
	*tx.waiting.Push() = s
	tx.count++
	tx.used += s.size
	return tx.room[tx.used-s.size : tx.used], nil
}

// commit queues the train being built, if there is one.
func (p *posts) commit() {
	tx := &p.tx
	if tx.count > 0 {
		first := tx.first + uint64(tx.waiting.Len()-tx.count)
		p.link.Commit(Train{Len: tx.used, Token: first<<tokenShift | uint64(tx.count)})
		tx.room, tx.used, tx.count = nil, 0, 0
	}
}

// flush reports whether the link has dealt with every send. A link does not
// say which of its trains still wait, so until then none is complete.
func (p *posts) flush() bool {
	p.commit()
	if p.link.Flush(p.tx.onFailure) {
		return false
	}
	p.finishSends(nil)
	return true
}

func (p *posts) trainFailed(f Failure) {
	tx := &p.tx
	at := (f.Token - tx.first<<tokenShift) >> tokenShift
	end := min(at+f.Token&(1<<tokenShift-1), uint64(tx.waiting.Len()))
	for ; at < end; at++ {
		tx.waiting.At(int(at)).err = f.Err
	}
}

// finishSends completes every waiting send, with err unless it has its own.
func (p *posts) finishSends(err error) {
	tx := &p.tx
	for ; tx.waiting.Len() > 0; tx.waiting.Pop() {
		s := tx.waiting.At(0)
		if s.err == nil {
			s.err = err
		}
		if s.err == nil {
			p.stats.Sent++
		} else {
			p.stats.SendErrors++
		}
		if !s.injected {
			entry := tx.complete(s.id, s.context, cq.Send)
			entry.Peer, entry.Len, entry.Err = s.peer, s.size, s.err
		}
		tx.first++
	}
	tx.entries.Publish()
}
