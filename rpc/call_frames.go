package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file is the caller's side of a call's stream. All of it runs under the engine's lock.

// start opens the call's stream and writes its request.
func (c *call) start() {
	s := c.session
	s.started++
	c.holders.Add(1)
	c.stream = s.inner.Streams().Open(c)
	open := callwire.Open{AwaitsAccept: c.streaming != nil, Method: []byte(c.method), Metadata: c.metadata}
	if !c.deadline.IsZero() {
		open.Timeout = max(time.Until(c.deadline), 1)
	}
	if c.streaming != nil {
		c.write(open.Append(c.frames()))
		return
	}
	c.write(c.appendMessage(open.Append(c.frames()), c.request, c.lends()))
	c.stream.CloseWrite()
}

func (c *call) lends() bool { return len(c.request) > maxCopied }

// Changed implements mux.Owner.
func (c *call) Changed() {
	switch s := c.session; {
	case c.stream.Done():
		c.stream = nil
		s.started--
		if next := s.waiting.First(); next != nil {
			s.waiting.Remove(&next.inWaiting)
			next.start()
		}
		c.release()
	case c.ended:
	default:
		c.advance()
		if c.accepted && !c.ended {
			c.wakeIfReady(&c.streaming.duplex)
		}
	}
}

// advance acts on the frames that have arrived, up to a message that is for Recv.
func (c *call) advance() {
	for !c.ended {
		kind, payload, err := c.next()
		more := false
		if kind != 0 {
			more, err = c.take(kind, payload)
		}
		if err != nil {
			c.fail(err)
		}
		if !more {
			return
		}
	}
}

// take acts on one frame, and reports whether it is done with it.
func (c *call) take(kind callwire.Kind, payload []byte) (done bool, err error) {
	unaccepted := c.streaming != nil && !c.accepted
	switch {
	case kind == callwire.KindStatus:
		return true, c.takeStatus(payload)
	case kind == callwire.KindAccept && unaccepted:
		c.accepted = true
		c.waiter.Finish()
		return true, nil
	case unaccepted:
	case kind == callwire.KindMessage:
		c.setHeader(nil)
		return c.takeMessage()
	case kind == callwire.KindHeader && !c.hasHeader:
		if err := callwire.CheckMetadata(payload); err != nil {
			return false, malformed{err}
		}
		c.setHeader(callwire.ParseMetadata(string(payload)))
		return true, nil
	}
	return false, misplaced(kind)
}

// setHeader takes the header, unless there has been one.
func (c *call) setHeader(md Metadata) {
	if c.hasHeader {
		return
	}
	c.hasHeader = true
	c.header = md
	if c.streaming != nil {
		c.streaming.headerReader.Wake()
	}
}

func (c *call) takeMessage() (done bool, err error) {
	switch {
	case c.size > uint64(c.maxReply):
		c.end(fmt.Errorf("%w: the reply has %d bytes, and MaxReply is %d", ErrTooLarge, c.size, c.maxReply))
	case c.streaming != nil:
	case c.hasReply:
		c.end(errors.New("the handler sent more than one reply"))
	default:
		c.hasReply, err = c.fill(&c.reply)
		return c.hasReply, err
	}
	return false, nil
}

func (c *call) takeStatus(payload []byte) error {
	var status callwire.Status
	if err := status.Parse(payload); err != nil {
		return malformed{err}
	}
	c.trailer = callwire.ParseMetadata(string(status.Trailer))
	err := statusError(&status)
	switch {
	case err != nil:
	case c.streaming == nil && !c.hasReply:
		err = errors.New("the handler sent no reply")
	case c.streaming != nil && !c.accepted:
		return misplaced(callwire.KindStatus)
	}
	// What the server has yet to ack is of no more use, but dropping it takes a frame.
	if c.stream.Unsent() == 0 && (!c.lends() || c.stream.Unacked() == 0) {
		c.stream.Close()
		c.finish(err)
	} else {
		c.end(err)
	}
	return nil
}

// isUnseen reports whether the server is sure not to have acted on the call.
func (c *call) isUnseen() bool { return c.stream == nil || c.stream.Unseen() }

// fail ends the call with an error of its stream or its session.
func (c *call) fail(err error) {
	if err == io.EOF { //nolint:errorlint // A stream does not wrap it.
		err = malformed{errors.New("it has no status")}
	}
	if _, ok := errors.AsType[malformed](err); ok {
		c.end(fmt.Errorf("the reply cannot be read: %w", err))
		return
	}
	if !c.isUnseen() {
		c.end(mayHaveRun{err})
		return
	}
	reset, _ := errors.AsType[mux.Reset](err)
	switch code := wire.CloseCode(reset); code {
	case wire.CloseDraining:
		err = ErrShutdown
		fallthrough
	case wire.CloseRetired:
		c.session.inner.Retire(code)
		c.mayRestart = true
	case wire.CloseFull:
		err = ErrBusy
	default:
		c.mayRestart = c.session.inner.Stale()
	}
	c.end(notSent(err))
}

// giveUp ends the call because its context has, unless it has ended already. It takes the lock.
func (c *call) giveUp(cause error) {
	c.session.engine.Lock()
	defer c.session.engine.Unlock()
	switch {
	case c.ended:
	case c.isUnseen():
		c.end(notSent(cause))
	default:
		if errors.Is(cause, context.DeadlineExceeded) {
			c.stream.SetLabel(callwire.LabelExpired)
		}
		c.end(cause)
	}
}

// end gives the call its outcome, and has the server let go of it.
func (c *call) end(err error) {
	if c.stream == nil {
		c.session.waiting.Remove(&c.inWaiting)
	} else {
		c.stream.Abort(wire.CloseReset)
	}
	c.finish(err)
}

func (c *call) finish(err error) {
	switch s := c.session; {
	case err == nil:
		c.count(observe.Client, c.counted, observe.OK, s.arrived())
	case c.accepted || !errors.Is(err, ErrNotSent):
		c.count(observe.Client, c.counted, s.node.outcomeOf(err), s.engine.Now())
	default:
		c.took += s.engine.Now().Sub(c.began)
	}
	c.ended = true
	c.err = err
	c.session.unanswered--
	if c.accepted {
		c.streaming.wakeAll()
		c.streaming.stopWatching()
	}
	c.waiter.Finish()
}
