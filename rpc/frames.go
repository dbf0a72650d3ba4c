package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file has what both sides of a call do with its stream, under the engine's lock.

// A malformed is the error for bytes of a peer that break the format.
type malformed struct{ error }

var errCut = malformed{errors.New("the stream ends in the middle of a frame")}

func misplaced(kind callwire.Kind) error {
	return malformed{fmt.Errorf("a frame of kind %d is out of place", kind)}
}

// A frameReader takes the frames of a stream as their bytes arrive.
type frameReader struct {
	size   uint64        // of the current frame's payload
	kind   callwire.Kind // zero between frames
	posted bool          // the stream has a buffer for the current message
}

// next returns the kind of the next frame, or zero if too little of it has arrived. A
// message stays the next frame until fill has read it. Any other is returned once, with its
// payload, which lies in scratch. After the last frame the error is io.EOF.
func (r *frameReader) next(s *mux.Stream, scratch *[]byte) (kind callwire.Kind, payload []byte, err error) {
	if r.kind == 0 {
		var head [callwire.MaxHead]byte
		var start int
		r.kind, r.size, start, err = callwire.ParseHead(head[:s.Peek(head[:])])
		switch {
		case err != nil:
			return 0, nil, malformed{err}
		case s.Readable() == 0:
			return 0, nil, s.ReadErr()
		case start == 0:
			return 0, nil, cutBy(s)
		}
		s.Discard(start)
	}
	kind = r.kind
	if kind == callwire.KindMessage {
		return kind, nil, nil
	}
	if uint64(s.Readable()) < r.size {
		return 0, nil, cutBy(s) // The windows of rules have room for the rest.
	}
	*scratch = slices.Grow((*scratch)[:0], int(r.size))
	payload = (*scratch)[:r.size]
	s.Read(payload)
	r.kind = 0
	return kind, payload, nil
}

// cutBy returns why the rest of a frame will not come, or nil if it may.
func cutBy(s *mux.Stream) error {
	err := s.ReadErr()
	if err == io.EOF { //nolint:errorlint // A stream does not wrap it.
		return errCut
	}
	return err
}

// fill has the current message read into dst, which has its size and stays the same until
// fill reports that it is done.
func (r *frameReader) fill(s *mux.Stream, dst []byte) (done bool, err error) {
	if !r.posted {
		r.posted = true
		s.Grant(r.size)
		s.Post(dst)
	}
	if s.Posted() < len(dst) {
		return false, cutBy(s)
	}
	s.Unpost()
	*r = frameReader{}
	return true, nil
}

// appendTo is fill for a message that is appended to *buf.
func (r *frameReader) appendTo(s *mux.Stream, buf *[]byte) (done bool, err error) {
	size := int(r.size)
	if !r.posted {
		*buf = slices.Grow(*buf, size)[:len(*buf)+size]
	}
	return r.fill(s, (*buf)[len(*buf)-size:])
}

// canGoOn reports whether a goroutine that waits for a message has something to do.
func (r *frameReader) canGoOn(s *mux.Stream) bool {
	if r.posted {
		return uint64(s.Posted()) == r.size || s.ReadErr() != nil
	}
	return r.kind != 0 || s.Readable() > 0 || s.ReadErr() != nil
}

const (
	// maxJoined is the longest body that is cheaper to copy twice than to write apart from its head.
	maxJoined = 512
	// maxCopied is the longest request or reply that is copied. A longer one is sent from where it lies.
	maxCopied = 16 << 10
	// maxUnsent is how many bytes a call may have waiting before Send does too.
	maxUnsent = 256 << 10
)

// writeMessage writes some frames and then a message, and lends its body if it may. It
// returns what is left for the caller to write, after any frames that it appends.
func writeMessage(s *mux.Stream, frames, body []byte, lend bool) (rest []byte) {
	frames = callwire.AppendHead(frames, callwire.KindMessage, len(body))
	if len(body) <= maxJoined {
		return append(frames, body...)
	}
	s.Write(frames)
	if lend {
		s.Lend(body)
	} else {
		s.Write(body)
	}
	return frames[:0]
}

// send writes some frames, which lie in c.writing, and a copy of a message.
func (c *crew) send(s *mux.Stream, frames, message []byte) {
	c.writing = writeMessage(s, frames, message, false)
	s.Write(c.writing)
}

// isAbandoned reports whether the peer takes no more of a stream.
func isAbandoned(s *mux.Stream) bool {
	_, closed := s.PeerClosed()
	return closed || s.Err() != nil
}

// A seat is where one goroutine at a time waits for a stream, and polls meanwhile.
type seat struct {
	turn    sync.Mutex
	waiting bool
	waiter  progress.Waiter
}

// enter takes the seat's turn and then the lock of e, which it returns.
func (g *seat) enter(e session.Engine) session.Engine {
	g.turn.Lock()
	e.Lock()
	return e
}

func (g *seat) leave(e session.Engine) {
	e.Unlock()
	g.turn.Unlock()
}

// wait releases the lock until wake is called or ctx ends.
func (g *seat) wait(ctx context.Context, e session.Engine) {
	g.waiting = true
	e.Unlock()
	_ = e.Wait(ctx, &g.waiter) // The caller looks at ctx.
	e.Lock()
	g.wake()
	g.waiter.Reset()
}

func (g *seat) wake() {
	if g.waiting {
		g.waiting = false
		g.waiter.Finish()
	}
}

// A duplex has the goroutines that use one side of a streaming call.
type duplex struct{ sender, receiver seat }

// wakeIfReady wakes those that can go on.
func (d *duplex) wakeIfReady(s *mux.Stream, in *frameReader) {
	if d.receiver.waiting && in.canGoOn(s) {
		d.receiver.wake()
	}
	if d.sender.waiting {
		s.WatchAcks()
	}
	if d.sender.waiting && (s.Unsent() < maxUnsent || isAbandoned(s)) {
		d.sender.wake()
	}
}

func (d *duplex) wake() {
	d.sender.wake()
	d.receiver.wake()
}
