package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rxd"
)

// Metadata is text or bytes that travel beside a call's messages. The values of a key keep
// their order. The metadata of a request, of a header and of a trailer may each take 60 KiB.
type Metadata map[string][]string

// CallOptions change one call. The zero value changes nothing.
type CallOptions struct {
	// Metadata is what the handler gets from Request.Metadata.
	Metadata Metadata
	// MaxReply, if positive, takes the place of the node's.
	MaxReply int
}

// A Reply is all that a call has brought. Its metadata may also come with an error.
type Reply struct {
	Body            []byte
	Header, Trailer Metadata
	Session         *Session // nil if the call got none
}

// Call runs a method at a peer, appends its reply to reply, which may be nil,
// and returns the result. After an error it returns reply at its old length.
// Either way, the node has no further use for request and reply.
//
// The call runs at most once. If the error matches ErrNotSent, it has not run
// and never will. If ctx ends first, Call returns at once with an error that
// matches ctx's, and the handler's context ends too.
func (n *Node) Call(ctx context.Context, to av.Addr, method string, request, reply []byte) ([]byte, error) {
	result, err := n.CallWith(ctx, to, method, request, reply, CallOptions{})
	return result.Body, err
}

// CallWith is Call with options, and with the metadata that the handler has set.
func (n *Node) CallWith(ctx context.Context, to av.Addr, method string, request, reply []byte, options CallOptions) (Reply, error) {
	result, err := n.place(ctx, to, &order{method: method, request: request, reply: reply}, &options)
	if err != nil {
		result.Body = reply
	}
	return result, callError(method, err)
}

func callError(method string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("rpc: call %.255q: %w", method, err)
}

// An order is what each attempt at a call starts from.
type order struct {
	method         string
	counted        observe.Method
	request, reply []byte
	streaming      *ClientStream // nil for a call of one request and one reply
	deadline       time.Time
	took           time.Duration // by the attempts so far
	maxReply       int
	impatient      bool // the frontend has other servers
}

// A call is one attempt at a call of the node's own.
type call struct {
	attempt
	metadata []byte          // encoded
	waiter   progress.Waiter // until the call has ended, or the server has accepted its stream
	holders  atomic.Int32    // the caller, and the stream until it is done
}

// An attempt is the part of a call that starts afresh at each use. It has a stream from its turn until that is done.
type attempt struct {
	order
	half
	inWaiting       container.Node[call]
	header, trailer Metadata
	accepted        bool
	hasHeader       bool // or will have none
	hasReply        bool
	ended           bool
	mayRestart      bool // it has not run, and a new session may do better
	err             error
}

var calls = sync.Pool{New: func() any { return new(call) }}

// maxAttempts lets a call leave a stale session, be refused by a server that drains, and reach its successor.
const maxAttempts = 3

// place makes attempts at a call, and returns what the last has brought. It counts a call that has not run.
func (n *Node) place(ctx context.Context, to av.Addr, o *order, options *CallOptions) (_ Reply, err error) {
	defer func() {
		if n.front == nil && errors.Is(err, ErrNotSent) {
			session.Count(n.host, func(c *observe.Counts) { c.AddCall(observe.Client, o.counted, n.outcomeOf(err), o.took) })
		}
	}()
	switch {
	case len(o.method) > callwire.MaxMethod:
		return Reply{}, notSent(fmt.Errorf("%w: %w", ErrTooLarge, longMethodError(o.method)))
	case to == av.Any:
		return Reply{}, notSent(errors.New("it needs a peer, and av.Any names none"))
	}
	o.counted = observe.MethodOf(observe.Client, o.method)
	o.deadline, _ = ctx.Deadline()
	o.maxReply = min(cmp.Or(max(options.MaxReply, 0), n.limits.reply), longestMessage)
	once := n.front != nil && o.method != session.ProbeMethod
	o.impatient = once && n.front.HasChoice()
	shutDown := false
	for attempts := 1; ; attempts++ {
		reply, mayRestart, err := n.try(ctx, to, o, options.Metadata)
		if shutDown && errors.Is(err, rxd.ErrUnreachable) && errors.Is(err, ErrNotSent) {
			return reply, fmt.Errorf("%w, and no other has its address: %w", ErrShutdown, err)
		}
		refusedAgain := shutDown && errors.Is(err, ErrShutdown)
		if !mayRestart || refusedAgain || once || attempts == maxAttempts {
			return reply, err
		}
		shutDown = shutDown || errors.Is(err, ErrShutdown)
	}
}

// try makes one attempt, and waits for its outcome. That of a stream is nil once it has been accepted.
func (n *Node) try(ctx context.Context, to av.Addr, o *order, md Metadata) (_ Reply, mayRestart bool, _ error) {
	c := calls.Get().(*call)
	c.order = *o
	c.holders.Store(1)
	if err := n.submit(ctx, to, c, md); err != nil {
		c.release()
		return Reply{}, false, notSent(err)
	}
	if cause := c.session.engine.Wait(ctx, &c.waiter); cause != nil {
		c.giveUp(cause)
	}
	if c.accepted {
		o.streaming.call = c // It is never released, since the stream's methods may be called at any time.
		return Reply{}, false, nil
	}
	defer c.release()
	o.took = c.took
	return Reply{Body: c.reply, Header: c.header, Trailer: c.trailer, Session: c.session}, c.mayRestart, c.err
}

// submit gives c to a session.
func (n *Node) submit(ctx context.Context, to av.Addr, c *call, md Metadata) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	if len(md) > 0 {
		if c.metadata, err = callwire.AppendMetadata(c.metadata, md); err != nil {
			return fmt.Errorf("%w: %w", ErrTooLarge, err)
		}
	}
	s, err := n.reach(ctx, to)
	if err != nil {
		return err
	}
	c.session = s
	s.unanswered++
	if c.impatient {
		s.watch()
	}
	if s.started < n.limits.callsPerPeer/s.inner.Siblings() {
		c.start()
	} else {
		s.waiting.Add(&c.inWaiting, c)
	}
	c.began = s.engine.CallTime()
	s.engine.Unlock()
	return nil
}

// reach returns the session for a new call, with its engine locked.
func (n *Node) reach(ctx context.Context, to av.Addr) (*Session, error) {
	for {
		// The context is the caller's code, so it does not run under the lock.
		draining := n.draining.Load()
		if draining && ctx.Value(handlerKey{n}) == nil {
			return nil, net.ErrClosed
		}
		inner, err := n.host.Reach(to)
		if err != nil {
			return nil, err
		}
		if draining == n.draining.Load() {
			return sessionOf(inner), nil
		}
		inner.Engine().Unlock()
	}
}

func (c *call) release() {
	if c.holders.Add(-1) > 0 {
		return
	}
	c.attempt = attempt{}
	c.metadata = c.metadata[:0]
	c.waiter.Reset()
	calls.Put(c)
}
