//go:build !windows

package layers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

func TestCallModel(t *testing.T) {
	runModel(t, 10*time.Second, func(w *world) model { return &callModel{world: w} },
		"answered", "stream answered", "not sent", "in doubt", "given up", "handler lost its caller")
}

type callModel struct {
	*world
	calls []*call // The world's lock guards it.
}

// A call is what a caller and its handler will do, and what came of that.
type call struct {
	id                int
	caller            *process
	to                *node
	streaming         bool
	requests, replies [][]byte      // one each, unless it is streaming
	takes             time.Duration // in the handler; forever: until its context ends
	fails             bool          // The handler returns an error.
	limit             time.Duration // after which the caller gives up; forever: it does not
	hasDeadline       bool          // Otherwise it cancels.

	// The world's lock guards the rest.
	span
	err           error
	servers       []*process // one for each time that it has run
	handler       span
	interruptedAt time.Duration // when the handler found that its context had ended
	freed         int           // calls of AfterReply's function
}

func (c *call) String() string {
	return fmt.Sprintf("call %d from %s to %s", c.id, c.caller.node.name, c.to.name)
}

func (m *callModel) open(p *process, cfg rxd.Config) {
	n := must(rpc.Open(cfg, rpc.MaxCallsPerPeer(pick(m.dice, 2, 1024, 1024))))
	p.service = n
	n.Handle("single", func(ctx context.Context, r *rpc.Request) (reply []byte, err error) {
		err = m.serve(ctx, p, r, func(c *call) error {
			if !bytes.Equal(r.Body, c.requests[0]) {
				m.failf("%v has a wrong request", c)
			}
			reply = bytes.Clone(c.replies[0])
			return nil
		}, func() { clear(reply) })
		return reply, err
	})
	n.HandleStream("stream", func(ctx context.Context, s *rpc.ServerStream) error {
		return m.serve(ctx, p, s.Request, func(c *call) error {
			return m.exchange(c, s.Send, func() {}, s.Recv, c.replies, c.requests)
		}, func() {})
	})
}

var errPlanned = errors.New("it was meant to fail")

// serve notes a run of a handler, and takes the planned time after work.
func (m *callModel) serve(ctx context.Context, p *process, r *rpc.Request, work func(*call) error, free func()) (err error) {
	var c *call
	m.note(func() {
		c = m.calls[must(strconv.Atoi(r.Metadata()["id"][0]))]
		c.servers = append(c.servers, p)
		c.handler = span{m.elapsed(), forever}
	})
	m.logf("%v runs", c)
	r.AfterReply(func() {
		free()
		m.note(func() { c.freed++ })
	})
	done := make(chan struct{})
	m.spawn("the handler of "+c.String(), func() { <-done })
	defer close(done)
	if err = work(c); err == nil {
		select {
		case <-time.After(min(c.takes, 10*time.Hour)):
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	m.logf("%v: its handler returns %v", c, err)
	m.note(func() {
		c.handler.to = m.elapsed()
		if err != nil {
			c.interruptedAt = m.elapsed()
		}
	})
	if err == nil && c.fails {
		return errPlanned
	}
	return err
}

// exchange sends some messages while it receives others. It returns nil if those end in io.EOF.
func (m *callModel) exchange(c *call, send func([]byte) error, closeSend func(), recv func([]byte) ([]byte, error), out, in [][]byte) error {
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		for _, message := range out {
			if send(message) != nil {
				return // The receiver learns why.
			}
		}
		closeSend()
	})
	for i := 0; ; i++ {
		got, err := recv(nil)
		switch {
		case err == io.EOF && i == len(in): //nolint:errorlint // It must not be wrapped.
			return nil
		case errors.Is(err, io.EOF):
			m.failf("%v: a clean end after %d messages of %d", c, i, len(in))
			return err
		case err != nil:
			return err
		case i >= len(in) || !bytes.Equal(got, in[i]):
			m.failf("%v: message %d is wrong", c, i)
		}
	}
}

func (m *callModel) messages(count int) (all [][]byte) {
	most := pick(m.dice, 100, 100, 40_000, 600_000)
	for range count {
		all = append(all, noise[m.IntN(1<<20):][:m.size(most)])
	}
	return all
}

func (m *callModel) begin(from *process, to *node) {
	for range pick(m.dice, 1, 1, 2, 6) {
		c := &call{
			caller: from, to: to, streaming: m.chance(0.25), fails: m.chance(0.1), hasDeadline: m.chance(0.5),
			requests: m.messages(1), replies: m.messages(1), interruptedAt: forever,
			takes: pick(m.dice, 0, 0, m.moment(), m.moment(), m.between(m.delay, 10*m.timeout), forever),
			limit: pick(m.dice, forever, forever, forever, m.moment()),
		}
		if c.streaming {
			c.requests, c.replies = m.messages(m.IntN(5)), m.messages(m.IntN(5))
		}
		if c.takes == forever {
			c.limit = m.between(m.delay, 10*m.timeout)
		}
		m.note(func() {
			c.id = len(m.calls)
			m.calls = append(m.calls, c)
		})
		m.spawn(c.String(), func() { m.place(c) })
	}
}

func (m *callModel) place(c *call) {
	c.caller.node.awaitResume()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if c.limit != forever && c.hasDeadline {
		ctx, cancel = context.WithTimeout(ctx, c.limit)
		defer cancel()
	} else if c.limit != forever {
		defer time.AfterFunc(c.limit, cancel).Stop()
	}
	start := m.elapsed()
	m.logf("%v starts: streaming %v, takes %v, limit %v, deadline %v", c, c.streaming, c.takes, c.limit, c.hasDeadline)
	err := m.invoke(ctx, c)
	m.logf("%v returns %v", c, err)
	m.note(func() { c.span, c.err = span{start, m.elapsed()}, err })
}

func (m *callModel) invoke(ctx context.Context, c *call) error {
	n := c.caller.service.(*rpc.Node)
	to := must(n.Endpoint().AV().Insert(c.to.addr()))
	options := rpc.CallOptions{Metadata: rpc.Metadata{"id": {strconv.Itoa(c.id)}}}
	if c.streaming {
		s, err := n.Stream(ctx, to, "stream", options)
		if err != nil {
			return err
		}
		return m.exchange(c, s.Send, s.CloseSend, s.Recv, c.requests, c.replies)
	}
	request := bytes.Clone(c.requests[0])
	defer clear(request) // The node must have no further use for it.
	reply, err := n.CallWith(ctx, to, "single", request, nil, options)
	if err == nil && !bytes.Equal(reply.Body, c.replies[0]) {
		m.failf("%v has a wrong reply", c)
	}
	return err
}

func (m *callModel) check() {
	for _, c := range m.calls {
		if runs := len(c.servers); runs > 1 || c.freed != runs {
			m.failf("%v ran %d times, and its reply was freed %d times", c, runs, c.freed)
		}
		if took := c.span.to - c.from; took > c.limit {
			m.failf("%v took %v, with a limit of %v", c, took, c.limit)
		}
		m.checkOutcome(c)
		if len(c.servers) > 0 {
			m.checkHandler(c)
		}
	}
}

// mayBeSevered reports whether the call's session had a reason to fail by some time.
func (m *callModel) mayBeSevered(c *call, at time.Duration) bool {
	if m.hadOutage(c.caller.node, c.to, span{c.from, at}, true) || c.caller.abrupt && c.caller.leftAt <= at {
		return true
	}
	for _, p := range c.to.past {
		// A call may go to a process that has gone unnoticed, and so may a goodbye be lost.
		unnoticed := p.abrupt || m.lossy || m.hadOutage(c.caller.node, c.to, span{p.leftAt, p.life.to}, false)
		if len(c.servers) == 0 && unnoticed && (span{p.leftAt, p.life.to + m.timeout}).overlaps(span{c.from, at}) {
			return true
		}
	}
	return len(c.servers) > 0 && c.servers[0].abrupt && c.servers[0].leftAt <= at
}

func (m *callModel) checkOutcome(c *call) {
	failure, handlerFailed := errors.AsType[*rpc.HandlerError](c.err)
	notSent, severed := errors.Is(c.err, rpc.ErrNotSent), m.mayBeSevered(c, c.span.to)
	if notSent && len(c.servers) > 0 {
		m.failf("%v ran, but returned: %v", c, c.err)
	}
	switch {
	case c.err == nil || handlerFailed:
		m.count(map[bool]string{false: "answered", true: "stream answered"}[c.streaming])
		if len(c.servers) == 0 || c.handler.to > c.span.to || c.fails != handlerFailed || handlerFailed && failure.Message != errPlanned.Error() {
			m.failf("%v returned %v, which its handler did not", c, c.err)
		}
	case c.span.to-c.from == c.limit:
		m.count("given up")
	case notSent:
		m.count("not sent")
		ownLeft := errors.Is(c.err, net.ErrClosed) && c.caller.leftAt <= c.span.to
		noRoute := errors.Is(c.err, rxd.ErrUnreachable) && m.mayLackRoute(c.caller.node, c.to, c.span.to)
		if !ownLeft && !severed && !noRoute && !m.mayBeRefused(c.caller.node, c.to, c.span) && !errors.Is(c.err, rpc.ErrBusy) {
			m.failf("%v was refused without cause: %v", c, c.err)
		}
	default:
		m.count("in doubt")
		if !severed {
			m.failf("%v failed without cause: %v", c, c.err)
		}
	}
}

// checkHandler wants a handler's context to end when its caller has gone, and only then.
func (m *callModel) checkHandler(c *call) {
	if c.interruptedAt != forever {
		m.count("handler lost its caller")
		if at := c.interruptedAt; at < c.span.to && !m.mayBeSevered(c, at) {
			m.failf("%v: its handler's context ended without cause", c)
		}
	}
	late, bound := span{c.span.to, c.handler.to}, time.Second
	if m.lossy || m.mayBeSevered(c, late.to) {
		bound = m.timeout * 5 / 4
	}
	if late.to-late.from > bound && !m.hadOutage(c.caller.node, c.to, late, false) {
		m.failf("%v: its handler outlived its caller by %v", c, late.to-late.from)
	}
}
