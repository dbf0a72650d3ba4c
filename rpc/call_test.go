package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rxd"
)

func TestEverySizeIsEchoed(t *testing.T) {
	for _, mode := range rxdtest.Modes {
		t.Run(mode.Name, func(t *testing.T) {
			cfg := mode.Config
			server := openNode(t, cfg)
			server.Handle("echo", echo)
			c := clientOf(t, openNode(t, cfg), server.ep)
			for _, size := range []int{0, 1, 64, 1500, maxJoined + 1, maxCopied, maxCopied + 1, large, 9 << 20} {
				c.wantEcho(size)
			}
			wantNothingLeft(t, c.Node, server)
		})
	}
}

func TestLongestNameFits(t *testing.T) {
	server, name := openServer(t), strings.Repeat("m", callwire.MaxMethod)
	server.Handle(name, func(_ context.Context, r *Request) ([]byte, error) { return []byte(r.Method), nil })
	c := openClient(t, server)
	reply, err := c.Call(c.ctx, c.server, name, make([]byte, maxCopied), nil)
	rxdtest.Must(t, err)
	rxdtest.Same(t, reply, []byte(name))
}

func TestReplyIsAppended(t *testing.T) {
	c := openClient(t, openServer(t))
	for _, size := range []int{10, large} {
		request, room := rxdtest.Pattern(1, size), append(make([]byte, 0, 4+size), "head"...)
		reply, err := c.Call(c.ctx, c.server, "echo", request, room)
		rxdtest.Must(t, err)
		rxdtest.Same(t, reply, append([]byte("head"), request...))
		if &reply[0] != &room[0] {
			t.Errorf("a reply of %d bytes was not put in the room that it had", size)
		}
		reply, _ = c.Call(c.ctx, c.server, "absent", request, room)
		rxdtest.Same(t, reply, []byte("head"))
	}
}

func TestNodeServesAndCalls(t *testing.T) {
	server := openServer(t)
	server.Handle("call back", func(ctx context.Context, r *Request) ([]byte, error) {
		return server.Call(ctx, r.Peer, "echo", r.Body, []byte("back: "))
	})
	other := openClient(t, server)
	other.Handle("echo", echo)
	for _, c := range []*client{other, clientOf(t, server, server.ep)} {
		reply, err := c.Call(c.ctx, c.server, "call back", []byte("hello"), nil)
		rxdtest.Must(t, err)
		rxdtest.Same(t, reply, []byte("back: hello"))
		c.wantEcho(large)
	}
}

func TestCallsRunAtOnce(t *testing.T) {
	const calls = 384
	server := openServer(t)
	g, c := addGate(t, server), openClient(t, server)
	var done sync.WaitGroup
	for i := range calls {
		done.Go(func() {
			request := rxdtest.Pattern(i, i*i/3)
			if reply, err := c.Call(c.ctx, c.server, "gate", request, nil); err != nil || !bytes.Equal(reply, request) {
				t.Errorf("call %d got %d bytes, want its own %d: %v", i, len(reply), len(request), err)
			}
		})
	}
	for range calls {
		g.next()
	}
	g.open()
	done.Wait()
	wantNothingLeft(t, c.Node, server)
}

func TestEachFailureIsToldApart(t *testing.T) {
	var log bytes.Buffer
	server := openNode(t, rxd.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))}, MaxRequest(large))
	server.Handle("echo", echo)
	server.Handle("fail", func(context.Context, *Request) ([]byte, error) { return nil, notSent(ErrBusy) })
	server.Handle("panic", func(context.Context, *Request) ([]byte, error) { panic("oh no") })
	server.Handle("exit", func(context.Context, *Request) ([]byte, error) { runtime.Goexit(); return nil, nil })
	server.Handle("flood", func(context.Context, *Request) ([]byte, error) { return make([]byte, large+1), nil })
	c := openClient(t, server, MaxReply(large))

	for _, test := range []struct {
		method string
		size   int
		want   []error
		text   string
	}{
		{"fail", 0, nil, `rpc: call "fail": handler failed: "server busy; not sent"`},
		{"panic", 0, []error{ErrPanic}, "panicked"},
		{"exit", 0, []error{ErrPanic}, "panicked"},
		{"absent", 0, []error{ErrUnknownMethod, ErrNotSent}, `"absent": unknown method`},
		{"echo", large + 1, []error{ErrTooLarge, ErrNotSent}, "200001 bytes, and MaxRequest is 200000"},
		{"flood", 0, []error{ErrTooLarge}, "200001 bytes, and MaxReply is 200000"},
		{strings.Repeat("m", callwire.MaxMethod+1), 0, []error{ErrTooLarge, ErrNotSent}, "256 bytes"},
	} {
		err := c.try(c.ctx, test.method, make([]byte, test.size))
		if err == nil || !strings.Contains(err.Error(), test.text) || strings.Contains(err.Error(), "oh no") {
			t.Fatalf("%s: got error %v, want one with %q", test.method, err, test.text)
		}
		for _, kind := range []error{ErrNotSent, ErrUnknownMethod, ErrTooLarge, ErrBusy, ErrShutdown, ErrPanic} {
			if got, want := errors.Is(err, kind), errors.Is(errors.Join(test.want...), kind); got != want {
				t.Errorf("%s: errors.Is(%q, %q) is %v, want %v", test.method, err, kind, got, want)
			}
		}
		if _, got := errors.AsType[*HandlerError](err); got != (test.method == "fail") {
			t.Errorf("%s: whether %q is a HandlerError: %v", test.method, err, got)
		}
		c.wantEcho(large)
	}
	wantNothingLeft(t, c.Node, server)
	for _, want := range []string{"oh no", "Goexit", "call_test.go"} {
		if !strings.Contains(log.String(), want) {
			t.Errorf("the log lacks %q: %s", want, &log)
		}
	}
}

func TestPanicIsLoggedWithNoLogger(t *testing.T) {
	var out bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&out)
	server := openServer(t)
	server.Handle("panic", func(context.Context, *Request) ([]byte, error) { panic("oh no") })
	c := openClient(t, server)
	wantMayHaveRun(t, c.try(c.ctx, "panic", nil), ErrPanic)
	wantNothingLeft(t, server)
	if !strings.Contains(out.String(), "oh no") {
		t.Errorf("the standard logger got %q", &out)
	}
}

func TestMetadataAndCodesTravel(t *testing.T) {
	server := openServer(t)
	failure := &HandlerError{Message: "no", Code: 7, Details: "\x00\xff"}
	server.Handle("meta", func(_ context.Context, r *Request) ([]byte, error) {
		rxdtest.Must(t, errors.Join(r.SetHeader(r.Metadata()), r.SetHeader(Metadata{"k": {"3"}}), r.SetTrailer(Metadata{"": {""}})))
		if r.MetadataValue("k") != "1" || r.MetadataValue("1") != "" {
			t.Errorf("the first value of k is %q, and of an absent key %q", r.MetadataValue("k"), r.MetadataValue("1"))
		}
		if r.SetTrailer(Metadata{"long": {strings.Repeat("x", callwire.MaxMetadata)}}) == nil {
			t.Error("a trailer over the limit was taken")
		}
		return nil, map[string]error{"bare": failure, "wrapped": fmt.Errorf("nested: %w", failure)}[string(r.Body)]
	})
	c, long := openClient(t, server), strings.Repeat("x", callwire.MaxMetadata-20)
	for request, want := range map[string]*HandlerError{
		"": nil, "bare": failure, "wrapped": {Message: "nested: " + failure.Error(), Code: 7, Details: failure.Details},
	} {
		reply, err := c.CallWith(c.ctx, c.server, "meta", []byte(request), nil, CallOptions{Metadata: Metadata{"k": {"1", "2"}, "long": {long}}})
		if got, _ := errors.AsType[*HandlerError](err); !reflect.DeepEqual(got, want) || want == nil && err != nil {
			t.Errorf("got error %v, want %v", err, want)
		}
		if !reflect.DeepEqual(reply.Header, Metadata{"k": {"1", "2", "3"}, "long": {long}}) || !reflect.DeepEqual(reply.Trailer, Metadata{"": {""}}) {
			t.Errorf("got the header %.9q and the trailer %q", reply.Header, reply.Trailer)
		}
	}
	_, err := c.CallWith(c.ctx, c.server, "meta", nil, nil, CallOptions{Metadata: Metadata{"k": {long, long}}})
	wantNotSent(t, err, ErrTooLarge)
	_, err = c.CallWith(c.ctx, c.server, "echo", make([]byte, 11), nil, CallOptions{MaxReply: 10})
	wantMayHaveRun(t, err, ErrTooLarge)
}

func TestReplyIsFreeOnlyAfterItsLastUse(t *testing.T) {
	server := openServer(t)
	var lent atomic.Int64
	server.Handle("get", func(_ context.Context, r *Request) ([]byte, error) {
		reply := bytes.Clone(r.Body)
		lent.Add(1)
		r.AfterReply(func() {
			clear(reply)
			lent.Add(-1)
		})
		return reply, nil
	})
	c := openClient(t, server)
	for i := range 60 {
		request := rxdtest.Pattern(i, 1<<(i%21))
		ctx, cancel := context.WithTimeout(c.ctx, time.Microsecond<<(i%19))
		reply, err := c.Call(ctx, c.server, "get", request, nil)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			rxdtest.Same(t, reply, request)
		}
	}
	wantNothingLeft(t, c.Node, server)
	rxdtest.Eventually(t, "every reply is free", func() bool { return lent.Load() == 0 })
}

func TestRunningBytesAreBounded(t *testing.T) {
	server := openServer(t, MaxRunningBytes(2*large))
	g, c := addGate(t, server), openClient(t, server)
	c.wantEcho(3 * large)
	first, second := c.begin(c.ctx, "gate", make([]byte, large)), c.begin(c.ctx, "gate", make([]byte, large))
	g.next()
	g.next()
	other := openClient(t, server)
	wantNotSent(t, other.try(c.ctx, "echo", make([]byte, maxCopied+1)), ErrBusy)
	other.wantEcho(maxCopied)
	g.open()
	rxdtest.Must(t, errors.Join(<-first, <-second))
	other.wantEcho(large)
	wantNothingLeft(t, server)
}

func TestUploadsTakeTurns(t *testing.T) {
	server := openServer(t)
	server.HandleStream("stream", echoStream)
	c, request := openClient(t, server), rxdtest.Pattern(1, maxBuffered/2+1)
	var done sync.WaitGroup
	for i := range 6 {
		done.Go(func() {
			if reply, err := c.Call(c.ctx, c.server, []string{"echo", "stream"}[i%2], request, nil); !bytes.Equal(reply, request) {
				t.Errorf("call %d got %d bytes: %v", i, len(reply), err)
			}
		})
	}
	done.Wait()
	wantNothingLeft(t, c.Node, server)
}

func TestHandlerErrorStaysShortText(t *testing.T) {
	server := openServer(t)
	server.Handle("fail", func(_ context.Context, r *Request) ([]byte, error) { return nil, errors.New(string(r.Body)) })
	c := openClient(t, server)
	err := c.try(c.ctx, "fail", bytes.Repeat([]byte("\x1b[2J\n"), large))
	if failure, ok := errors.AsType[*HandlerError](err); !ok || len(failure.Message) != callwire.MaxText {
		t.Fatalf("got %.80q, want a HandlerError of %d bytes", err, callwire.MaxText)
	}
	if strings.ContainsAny(err.Error(), "\x1b\n") {
		t.Errorf("the text has control characters: %.80q", err)
	}
}

func TestBadPeersAreNotSent(t *testing.T) {
	n := openServer(t)
	for to, want := range map[av.Addr]error{av.Any: ErrNotSent, 99: av.ErrUnknown} {
		_, err := n.Call(rxdtest.Context(t), to, "echo", nil, nil)
		wantNotSent(t, err, want)
	}
	wantNothingLeft(t, n)
}

func TestBadSettingsAreRefused(t *testing.T) {
	for want, test := range map[string]struct {
		cfg     rxd.Config
		options []Option
	}{
		"MaxHandlers is 0":         {options: []Option{MaxHandlers(0)}},
		"MaxCallsPerPeer is 16385": {options: []Option{MaxCallsPerPeer(mostCallsPerPeer + 1)}},
		"MaxRequest is -1":         {options: []Option{MaxRequest(-1)}},
		"MaxReply is -1":           {options: []Option{MaxReply(-1)}},
		"an option is nil":         {options: []Option{nil}},
		"MaxRunningBytes is -1":    {options: []Option{MaxRunningBytes(-1)}},
		"Wire is libfabric":        {cfg: rxd.Config{Wire: rxd.Libfabric}},
		"Secret has 1 bytes":       {cfg: rxd.Config{Secret: []byte{1}}},
	} {
		test.cfg.Addr = "127.0.0.1:0"
		if _, err := Open(test.cfg, test.options...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
}

func TestServerAtItsLimitRefuses(t *testing.T) {
	for name, limit := range map[string]Option{"MaxHandlers": MaxHandlers(2), "MaxCallsPerPeer": MaxCallsPerPeer(2)} {
		t.Run(name, func(t *testing.T) {
			server := openServer(t, limit)
			g, c := addGate(t, server), openClient(t, server)
			first, second := c.begin(c.ctx, "gate", nil), c.begin(c.ctx, "gate", make([]byte, large))
			g.next()
			g.next()
			wantNotSent(t, c.try(c.ctx, "echo", nil), ErrBusy)
			wantNotSent(t, c.try(c.ctx, "echo", make([]byte, large)), ErrBusy)
			if name == "MaxCallsPerPeer" {
				openClient(t, server).wantEcho(1)
			}
			g.open()
			rxdtest.Must(t, errors.Join(<-first, <-second))
			c.wantEcho(1)
		})
	}
}

func TestCallsBeyondTheWindowWait(t *testing.T) {
	server := openServer(t, MaxCallsPerPeer(1), MaxHandlers(1))
	g, c := addGate(t, server), openClient(t, server, MaxCallsPerPeer(1))
	results := []<-chan error{c.begin(c.ctx, "gate", nil)}
	g.next()
	brief, cancel := context.WithTimeout(c.ctx, 10*time.Millisecond)
	defer cancel()
	wantNotSent(t, c.try(brief, "echo", nil), context.DeadlineExceeded)
	for i := range 50 {
		results = append(results, c.begin(c.ctx, "echo", make([]byte, i*2000)))
	}
	g.open()
	for _, result := range results {
		rxdtest.Must(t, <-result)
	}
	wantNothingLeft(t, c.Node, server)
}

func TestCancellationReachesTheHandler(t *testing.T) {
	for _, size := range []int{10, large} {
		server := openServer(t)
		g, c := addGate(t, server), openClient(t, server)
		ctx, cancel := context.WithCancel(t.Context())
		result := c.begin(ctx, "gate", make([]byte, size))
		served := g.next()
		if _, ok := served.Deadline(); ok || served.Err() != nil {
			t.Errorf("the handler starts with a deadline (%v) or an error (%v)", ok, served.Err())
		}
		derived, stop := context.WithTimeout(served, time.Hour)
		cancel()
		wantMayHaveRun(t, await(t, "the call to end", result), context.Canceled)
		await(t, "the handler's context to end", derived.Done())
		wantMayHaveRun(t, derived.Err(), context.Canceled)
		stop()

		g.open()
		wantNothingLeft(t, c.Node, server)
		wantNotSent(t, c.try(ctx, "echo", nil), context.Canceled)
		c.wantEcho(size)
	}
}

// A lapsingContext has a distant deadline, which passes when the test says so.
type lapsingContext struct{ context.Context }

func (c lapsingContext) Err() error {
	if c.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func TestDeadlineReachesTheHandler(t *testing.T) {
	server := openServer(t)
	g, c := addGate(t, server), openClient(t, server)
	want := time.Now().Add(time.Hour)
	ctx, lapse := context.WithDeadline(t.Context(), want)
	defer lapse()
	result := c.begin(lapsingContext{ctx}, "gate", nil)
	served := g.next()
	if got, _ := served.Deadline(); want.Sub(got) > time.Second || got.Sub(want) > rxdtest.Patience {
		t.Errorf("the handler's deadline is %v, want about %v", got, want)
	}
	lapse()
	wantMayHaveRun(t, <-result, context.DeadlineExceeded)
	await(t, "the handler's context to end", served.Done())
	wantMayHaveRun(t, context.Cause(served), context.DeadlineExceeded)
}

func TestCallThatNeverLeftIsNotSent(t *testing.T) {
	// An endpoint that nobody polls answers no opening.
	deaf := rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0", ManualProgress: true})
	c := clientOf(t, openNode(t, rxd.Config{PeerTimeout: time.Hour}), deaf)
	ctx, cancel := context.WithCancel(c.ctx)
	result := c.begin(ctx, "echo", nil)
	c.eventually(t, "the call has started", 1, unanswered)
	cancel()
	wantNotSent(t, <-result, context.Canceled)
	wantNothingLeft(t, c.Node)

	c = clientOf(t, openNode(t, rxd.Config{PeerTimeout: 50 * time.Millisecond}), deaf)
	wantNotSent(t, c.try(c.ctx, "echo", nil), rxd.ErrUnreachable)
	wantNothingLeft(t, c.Node)
}

func TestGivingUpAtAnyMomentLeavesNothing(t *testing.T) {
	server := openServer(t)
	c := openClient(t, server, MaxCallsPerPeer(6))
	var done sync.WaitGroup
	for seed := range 8 {
		done.Go(func() {
			rng := rand.New(rand.NewPCG(uint64(seed), 0))
			for range 200 {
				request := rxdtest.Pattern(rng.Int(), 1<<rng.IntN(18))
				ctx, cancel := context.WithTimeout(c.ctx, time.Microsecond<<rng.IntN(14))
				sent := bytes.Clone(request)
				reply, err := c.Call(ctx, c.server, "echo", sent, sent[:0])
				cancel()
				if !errors.Is(err, context.DeadlineExceeded) && !bytes.Equal(reply, request) {
					t.Errorf("got %d bytes, want the request's %d: %v", len(reply), len(request), err)
				}
				clear(sent) // the race detector checks that the node has let go of it
			}
		})
	}
	done.Wait()
	wantNothingLeft(t, c.Node, server)
}

func TestCallsAllocateLittle(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector makes pools drop what they are given")
	}
	c := openClient(t, openServer(t))
	request, reply := make([]byte, 64), make([]byte, 0, 64)
	allocs := testing.AllocsPerRun(500, func() {
		_, err := c.Call(c.ctx, c.server, "echo", request, reply)
		rxdtest.Must(t, err)
	})
	if allocs > 1 {
		t.Errorf("a call allocates %v times at both ends together, want 1", allocs)
	}
}
