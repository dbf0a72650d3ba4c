package rpc

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rxd"
)

// A puppet is a peer that writes whatever bytes a test likes to its streams.
type puppet struct {
	*rxd.Endpoint
	t       *testing.T
	host    session.Host
	node    av.Addr
	answers chan []byte // one for each stream that the node opens
}

func openPuppet(t *testing.T, n *Node, cfg rxd.Config) *puppet {
	p := &puppet{t: t, answers: make(chan []byte, 1)}
	layer := &session.Layer{Service: wire.Calls, Rules: rules, Attach: func(session.Session) mux.Acceptor { return p }}
	cfg.Addr = "127.0.0.1:0"
	cfg.Driver = layer
	p.Endpoint = rxdtest.Open(t, cfg)
	p.host = layer.Host
	p.node = rxdtest.Handle(t, p.Endpoint, n.ep)
	return p
}

func (p *puppet) Accept(s *mux.Stream) mux.Owner {
	s.Write(<-p.answers)
	s.CloseWrite()
	return nil
}

// open writes to a new stream, which it never closes. It returns a way to wait for all that the node writes.
func (p *puppet) open(b []byte, isAll bool) (answer func() []byte) {
	session, err := p.host.Reach(p.node)
	rxdtest.Must(p.t, err)
	defer session.Engine().UnlockNow()
	s := session.Streams().Open(nil)
	s.Write(b)
	if isAll {
		s.CloseWrite()
	}
	return func() (all []byte) {
		rxdtest.Eventually(p.t, "the node has answered", func() bool {
			session.Engine().Lock()
			defer session.Engine().Unlock()
			all = make([]byte, s.Readable())
			s.Peek(all)
			return s.ReadErr() != nil
		})
		return all
	}
}

func openFrame(method string) []byte { return (&callwire.Open{Method: []byte(method)}).Append(nil) }

func head(kind callwire.Kind, size int) []byte { return callwire.AppendHead(nil, kind, size) }

func TestUnreadableRequestsAreRefused(t *testing.T) {
	server := openServer(t)
	p, open := openPuppet(t, server, rxd.Config{}), openFrame("echo")
	for _, test := range []struct {
		want    string
		request []byte
	}{
		{"unknown kind 99", []byte{99, 0}},
		{"no request", nil},
		{"no request", open},
		{"middle of a frame", open[:1]},
		{"middle of a frame", open[:4]},
		{"middle of a frame", slices.Concat(open, head(callwire.KindMessage, large))},
		{"cut short", head(callwire.KindOpen, 0)},
		{"at most", head(callwire.KindOpen, 1<<30)},
		{"out of place", head(callwire.KindMessage, 0)},
		{"out of place", slices.Concat(open, open)},
		{"MaxRequest", slices.Concat(open, head(callwire.KindMessage, -1))},
	} {
		if got := p.open(test.request, true)(); !strings.Contains(string(got), test.want) {
			t.Errorf("the request %x got %q, want %q", test.request, got, test.want)
		}
	}
	wantNothingLeft(t, server)
}

func TestBadRepliesFailOnlyTheirCall(t *testing.T) {
	n := openNode(t, rxd.Config{})
	p := openPuppet(t, n, rxd.Config{})
	c, empty := clientOf(t, n, p.Endpoint), head(callwire.KindMessage, 0)
	for want, reply := range map[string][]byte{
		"no status":          empty,
		"unknown kind 99":    {99},
		"unknown status 200": (&callwire.Status{Outcome: 200}).Append(nil),
		"no reply":           new(callwire.Status).Append(nil),
		"MaxReply":           head(callwire.KindMessage, -1),
		"middle of a frame":  head(callwire.KindMessage, 10),
		"cut short":          append(head(callwire.KindHeader, 1), 5),
		"kind 2 is out":      head(callwire.KindAccept, 0),
		"kind 3 is out":      slices.Concat(empty, head(callwire.KindHeader, 0)),
	} {
		p.answers <- reply
		if err := c.try(c.ctx, "any", nil); err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, ErrNotSent) {
			t.Errorf("got error %v, want one with %q and without ErrNotSent", err, want)
		}
	}
	wantNothingLeft(t, n)
}

func TestCallerThatTakesNoRepliesIsBounded(t *testing.T) {
	const limit = 8
	server := openServer(t, MaxCallsPerPeer(limit))
	// The reply is longer than the window, which the puppet never moves.
	reply := make([]byte, rules.OpenerWindow+1)
	server.Handle("get", func(context.Context, *Request) ([]byte, error) { return reply, nil })
	p, request := openPuppet(t, server, rxd.Config{}), slices.Concat(openFrame("get"), head(callwire.KindMessage, 0))
	p.open(request, true)
	server.eventually(t, "the reply waits", 1, func(s *Session) int { return s.replying })
	server.sum(func(s *Session) int { s.replying += limit + replySlack - 1; return 0 })
	if got := p.open(request, true)(); !strings.Contains(string(got), "has not taken") {
		t.Errorf("a further call got %.80q", got)
	}
	openClient(t, server).wantEcho(large)
	rxdtest.Must(t, p.Close())
	wantNothingLeft(t, server)
}

func TestStalledUploadsHoldUpNoOther(t *testing.T) {
	const uploads = 20
	server := openServer(t, MaxHandlers(uploads/2+1), MaxRunningBytes(large))
	server.HandleStream("stream", echoStream)
	p := openPuppet(t, server, rxd.Config{})
	for i := range uploads {
		p.open(slices.Concat(openFrame([]string{"echo", "stream"}[i%2]), head(callwire.KindMessage, maxBuffered/2)), false)
	}
	server.eventually(t, "all but two wait for memory", uploads-2, func(s *Session) int { return len(slices.Collect(s.uploads.All)) })
	server.eventually(t, "they have their share of memory", maxBuffered, func(s *Session) int { return s.buffered })
	openClient(t, server).wantEcho(large)
	rxdtest.Must(t, p.Close())
	wantNothingLeft(t, server)
}

func TestStuckServerHoldsUpNoOther(t *testing.T) {
	const window = 4
	n := openNode(t, rxd.Config{PeerTimeout: time.Hour}, MaxCallsPerPeer(window))
	// This endpoint works only while the test waits on it.
	p := openPuppet(t, n, rxd.Config{ManualProgress: true})
	rxdtest.Must(t, p.Send(rxdtest.Context(t), p.node, nil))
	stuck, request := clientOf(t, n, p.Endpoint), make([]byte, large)
	for range 10 * window {
		ctx, cancel := context.WithTimeout(stuck.ctx, time.Millisecond)
		if err := stuck.try(ctx, "any", request); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got error %v, want the deadline's", err)
		}
		cancel()
	}
	if streams := n.sum(func(s *Session) int { return s.inner.Streams().Len() }); streams > window {
		t.Errorf("%d calls are queued, want at most %d", streams, window)
	}
	if kept := n.sum(unackedBytes); kept != 0 {
		t.Errorf("the node may still read %d bytes of calls that have returned", kept)
	}
	clientOf(t, n, openServer(t).ep).wantEcho(large)
}

func unackedBytes(s *Session) (total int) {
	for stream := range s.inner.Streams().All {
		total += int(stream.Unacked())
	}
	return total
}

func TestSessionsErrorNeverMakesACallThatRanSafeToRepeat(t *testing.T) {
	server := openServer(t)
	g, c := addGate(t, server), openClient(t, server)
	result := c.begin(c.ctx, "gate", nil)
	g.next()
	for s := range c.host.Sessions {
		s.Streams().Fail(notSent(rxd.ErrUnreachable))
	}
	wantMayHaveRun(t, <-result, rxd.ErrUnreachable)
}
