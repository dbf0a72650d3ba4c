package rpc

import (
	"context"
	"errors"
	"io"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
)

func echoStream(_ context.Context, s *ServerStream) error {
	for buf, err := []byte(nil), error(nil); ; {
		buf, err = s.Recv(buf[:0])
		if errors.Is(err, io.EOF) {
			return s.SetTrailer(Metadata{"method": {s.Method}})
		}
		if err == nil {
			err = s.Send(buf)
		}
		if err != nil {
			return err
		}
	}
}

func (c *client) stream(ctx context.Context, method string) *ClientStream {
	c.t.Helper()
	s, err := c.Stream(ctx, c.server, method, CallOptions{})
	rxdtest.Must(c.t, err)
	return s
}

func TestStreamCarriesMessagesBothWays(t *testing.T) {
	server := openServer(t)
	server.HandleOthers(echoStream)
	c := openClient(t, server)
	s := c.stream(c.ctx, "any")
	const count = 300
	message := func(i int) []byte { return rxdtest.Pattern(i, 1<<(i%22)-1) }
	go func() {
		for i := range count {
			if err := s.Send(message(i)); err != nil {
				t.Error(err)
			}
		}
		s.CloseSend()
	}()
	for i := range count {
		got, err := s.Recv([]byte("head"))
		rxdtest.Must(t, err)
		rxdtest.Same(t, got, append([]byte("head"), message(i)...))
	}
	if _, err := s.Recv(nil); err != io.EOF || !reflect.DeepEqual(s.Trailer(), Metadata{"method": {"any"}}) { //nolint:errorlint // It is not wrapped.
		t.Errorf("the stream ends with %v and the trailer %v", err, s.Trailer())
	}
	if s.Send(nil) == nil {
		t.Error("a message was taken after CloseSend")
	}
	wantNothingLeft(t, c.Node, server)
}

func TestEitherKindOfCallReachesEitherKindOfHandler(t *testing.T) {
	server := openServer(t)
	server.HandleStream("repeat", func(_ context.Context, s *ServerStream) error {
		request, err := s.Recv(nil)
		for range len(request) {
			err = errors.Join(err, s.Send(request))
		}
		return err
	})
	c := openClient(t, server)
	for size := range 3 {
		if err := c.try(c.ctx, "repeat", make([]byte, size)); (err == nil) != (size == 1) || errors.Is(err, ErrNotSent) {
			t.Errorf("a call with %d replies got the error %v", size, err)
		}
	}

	s := c.stream(c.ctx, "echo")
	rxdtest.Must(t, s.Send([]byte("hello")))
	reply, err := s.Recv(nil)
	rxdtest.Must(t, err)
	rxdtest.Same(t, reply, []byte("hello"))

	s = c.stream(c.ctx, "echo")
	s.CloseSend()
	_, err = s.Recv(nil)
	wantNotSent(t, err, ErrNotSent)
	wantNothingLeft(t, c.Node, server)
}

func TestRefusedStreamIsNotSent(t *testing.T) {
	server := openServer(t, MaxHandlers(1))
	server.HandleStream("stream", echoStream)
	c := openClient(t, server)
	held := c.stream(c.ctx, "stream")
	for method, want := range map[string]error{"absent": ErrUnknownMethod, "stream": ErrBusy} {
		_, err := c.Stream(c.ctx, c.server, method, CallOptions{})
		wantNotSent(t, err, want)
	}
	stopped := beginShutdown(t, server)
	_, err := c.Stream(c.ctx, c.server, "stream", CallOptions{})
	wantNotSent(t, err, ErrShutdown)
	held.CloseSend()
	rxdtest.Must(t, <-stopped)
	_, err = held.Recv(nil)
	wantMayHaveRun(t, err, io.EOF)
}

func TestHeaderComesBeforeAnyMessage(t *testing.T) {
	server := openServer(t)
	server.HandleStream("header", func(_ context.Context, s *ServerStream) error {
		if err := s.SendHeader(s.Metadata()); err != nil {
			return err
		}
		_, _ = s.Recv(nil)
		return s.SetHeader(s.Metadata())
	})
	server.HandleStream("none", func(context.Context, *ServerStream) error { return nil })
	c, want := openClient(t, server), Metadata{"k": {"v"}}
	s, err := c.Stream(c.ctx, c.server, "header", CallOptions{Metadata: want})
	rxdtest.Must(t, err)
	if got, ok := s.Header(); !ok || !reflect.DeepEqual(got, want) {
		t.Errorf("got the header %v, %v", got, ok)
	}
	s.CloseSend()
	if _, err := s.Recv(nil); !errors.As(err, new(*HandlerError)) {
		t.Errorf("a second header gave %v", err)
	}
	if _, ok := c.stream(c.ctx, "none").Header(); ok {
		t.Error("a call with no header and no message has a header")
	}
}

func TestSenderWaitsForASlowReader(t *testing.T) {
	const size = 64 << 10
	server := openServer(t)
	var sent atomic.Int64
	ended := make(chan error, 1)
	server.HandleStream("flood", func(_ context.Context, s *ServerStream) (err error) {
		for ; err == nil; err = s.Send(make([]byte, size)) {
			sent.Add(size)
		}
		ended <- err
		return err
	})
	c := openClient(t, server)
	ctx, cancel := context.WithCancel(c.ctx)
	s := c.stream(ctx, "flood")
	rxdtest.Eventually(t, "the window is full", func() bool { return sent.Load() > int64(rules.OpenerWindow) })
	c.wantEcho(large)
	if most := int64(rules.OpenerWindow) + maxUnsent + 3*size; sent.Load() > most {
		t.Errorf("%d bytes were taken, want at most %d", sent.Load(), most)
	}
	for range 2 * rules.OpenerWindow / size {
		_, err := s.Recv(nil)
		rxdtest.Must(t, err)
	}
	cancel() // No goroutine of the caller waits in the stream.
	wantMayHaveRun(t, await(t, "the handler to end", ended), context.Canceled)
	_, err := s.Recv(nil)
	wantMayHaveRun(t, err, context.Canceled)
	wantNothingLeft(t, c.Node, server)
}

func TestEarlyEndReachesABlockedSender(t *testing.T) {
	server := openServer(t, MaxRequest(large))
	server.HandleStream("stream", echoStream)
	c := openClient(t, server)
	s := c.stream(c.ctx, "stream")
	rxdtest.Must(t, s.Send([]byte("first")))
	var err error
	for err == nil {
		err = s.Send(make([]byte, large+1))
	}
	wantMayHaveRun(t, err, io.EOF)
	first, err := s.Recv(nil)
	rxdtest.Must(t, err)
	rxdtest.Same(t, first, []byte("first"))
	if _, err := s.Recv(nil); !errors.As(err, new(*HandlerError)) {
		t.Errorf("got error %v, want the handler's", err)
	}
	wantNothingLeft(t, c.Node, server)
}

// An unwatchedDeadline has a deadline at which it does not end.
type unwatchedDeadline struct {
	context.Context
	at time.Time
}

func (c unwatchedDeadline) Deadline() (time.Time, bool) { return c.at, true }

func TestServerEnforcesTheDeadlineItself(t *testing.T) {
	server := openServer(t)
	server.HandleStream("stream", echoStream)
	g, c := addGate(t, server), openClient(t, server)
	_, err := c.stream(unwatchedDeadline{c.ctx, time.Now().Add(20 * time.Millisecond)}, "stream").Recv(nil)
	wantMayHaveRun(t, err, context.DeadlineExceeded)
	wantMayHaveRun(t, c.try(unwatchedDeadline{c.ctx, time.Now()}, "gate", nil), context.DeadlineExceeded)
	if len(g.arrived) != 0 {
		t.Error("a handler was started after its deadline")
	}
}

func TestCutStreamDoesNotEndInEOF(t *testing.T) {
	server := openServer(t)
	server.HandleStream("stream", echoStream)
	c := openClient(t, server)
	s := c.stream(c.ctx, "stream")
	rxdtest.Must(t, server.Close())
	if _, err := s.Recv(nil); err == nil || errors.Is(err, io.EOF) || errors.Is(err, ErrNotSent) {
		t.Errorf("got error %v", err)
	}
}
