package rpc

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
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

// A half is one side of a call. It takes the other's frames as their bytes arrive.
type half struct {
	session *Session
	stream  *mux.Stream // nil while the call has none
	began   clock.Instant

	size   uint64        // of the current frame's payload
	kind   callwire.Kind // zero between frames
	posted bool          // the stream has a buffer for the current message
}

// next returns the kind of the next frame, or zero if too little of it has arrived. A
// message stays the next frame until fill has read it. Any other is returned once, with its
// payload, which is valid until the next call. After the last frame the error is io.EOF.
func (h *half) next() (kind callwire.Kind, payload []byte, err error) {
	s := h.stream
	if h.kind == 0 {
		var head [callwire.MaxHead]byte
		var start int
		h.kind, h.size, start, err = callwire.ParseHead(head[:s.Peek(head[:])])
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
	kind = h.kind
	if kind == callwire.KindMessage {
		return kind, nil, nil
	}
	if uint64(s.Readable()) < h.size {
		return 0, nil, cutBy(s) // The windows of rules have room for the rest.
	}
	crew := h.session.crew
	crew.reading = slices.Grow(crew.reading[:0], int(h.size))[:h.size]
	s.Read(crew.reading)
	h.kind = 0
	return kind, crew.reading, nil
}

// cutBy returns why the rest of a frame will not come, or nil if it may.
func cutBy(s *mux.Stream) error {
	err := s.ReadErr()
	if err == io.EOF { //nolint:errorlint // A stream does not wrap it.
		return errCut
	}
	return err
}

// fill appends the current message to *buf, which the caller leaves alone until fill reports that it is done.
func (h *half) fill(buf *[]byte) (done bool, err error) {
	s, size := h.stream, int(h.size)
	if !h.posted {
		h.posted = true
		*buf = slices.Grow(*buf, size)[:len(*buf)+size]
		s.Grant(h.size)
		s.Post((*buf)[len(*buf)-size:])
	}
	if s.Posted() < size {
		return false, cutBy(s)
	}
	s.Unpost()
	h.kind = 0
	h.posted = false
	return true, nil
}

const (
	// maxJoined is the longest body that is cheaper to copy twice than to write apart from its head.
	maxJoined = 512
	// maxCopied is the longest request or reply that is copied. A longer one is sent from where it lies.
	maxCopied = 16 << 10
	// maxUnsent is how many bytes a call may have waiting before Send does too.
	maxUnsent = 256 << 10
)

// frames returns an empty buffer, in which to build frames for write.
func (h *half) frames() []byte { return h.session.crew.writing[:0] }

func (h *half) write(frames []byte) {
	h.session.crew.writing = frames
	h.stream.Write(frames)
}

// appendMessage appends a message to some frames. If it is long, it writes them all, and lends the body if it may.
func (h *half) appendMessage(frames, body []byte, lend bool) (rest []byte) {
	frames = callwire.AppendHead(frames, callwire.KindMessage, len(body))
	if len(body) <= maxJoined {
		return append(frames, body...)
	}
	h.stream.Write(frames)
	if lend {
		h.stream.Lend(body)
	} else {
		h.stream.Write(body)
	}
	return frames[:0]
}

// A duplex has the goroutines that use one side of a streaming call.
type duplex struct{ sender, receiver, headerReader session.Seat }

// enter takes the seat's turn and then the engine's lock.
func (h *half) enter(s *session.Seat) *session.Seat {
	s.Turn.Lock()
	h.session.engine.Lock()
	return s
}

func (h *half) leave(s *session.Seat) {
	h.session.engine.Unlock()
	s.Turn.Unlock()
}

// isBacklogged reports whether a sender must wait. If so, the stream changes at the next ack.
func (h *half) isBacklogged() bool {
	if h.stream.Unsent() < maxUnsent {
		return false
	}
	h.stream.WatchAcks()
	return true
}

// wakeIfReady wakes those that can go on.
func (h *half) wakeIfReady(d *duplex) {
	hasNews := h.kind != 0 || h.stream.Readable() > 0
	if h.posted {
		hasNews = uint64(h.stream.Posted()) == h.size
	}
	if hasNews || h.stream.ReadErr() != nil {
		d.receiver.Wake()
	}
	if d.sender.IsTaken() && !h.isBacklogged() {
		d.sender.Wake()
	}
}

func (d *duplex) wakeAll() {
	d.sender.Wake()
	d.receiver.Wake()
	d.headerReader.Wake()
}
