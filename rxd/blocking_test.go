package rxd_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// concurrently runs f on n goroutines, and ends the test if one fails.
func concurrently(t *testing.T, n int, f func(i int) error) {
	t.Helper()
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { errs[i] = f(i) })
	}
	wg.Wait()
	for i, err := range errs {
		if err != nil {
			t.Fatalf("goroutine %d: %v", i, err)
		}
	}
}

// inBackground starts f, gives it time to block, and returns a function that waits for it.
func inBackground(f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	time.Sleep(5 * time.Millisecond)
	return func() error { return <-done }
}

// eachWayOfWaiting runs f on a pair under each setting that changes who polls.
func eachWayOfWaiting(t *testing.T, f func(*testing.T, *rxdtest.Pair)) {
	for _, c := range []struct {
		name  string
		procs int
		spin  time.Duration
	}{{"default", 0, 0}, {"one processor", 1, 0}, {"many processors", 8, 0}, {"no spin", 0, -1}} {
		t.Run(c.name, func(t *testing.T) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(c.procs))
			f(t, rxdtest.Loopback(t, rxd.Config{Spin: c.spin}))
		})
	}
}

func TestThousandsOfGoroutinesInDo(t *testing.T) {
	const callers, calls = 1500, 2
	eachWayOfWaiting(t, func(t *testing.T, p *rxdtest.Pair) {
		// Each even goroutine calls, under a tag of its own, and the next one answers.
		concurrently(t, 2*callers, func(i int) error {
			tag := uint64(i / 2)
			for call := range calls {
				want, buf := rxdtest.Pattern(i/2*calls+call, 40), make([]byte, 40)
				s, steps := p.A, []rxd.Op{{Kind: rxd.OpSend, Buf: want}, {Kind: rxd.OpRecv, Buf: buf}}
				if i%2 == 1 {
					s, steps = p.B, []rxd.Op{{Kind: rxd.OpRecv, Buf: buf}, {Kind: rxd.OpSend, Buf: buf}}
				}
				for _, op := range steps {
					op.Flags, op.Tag, op.Peer = rxd.Tagged, tag, s.Peer
					if _, err := s.Do(s.Ctx, op); err != nil {
						return err
					}
				}
				if string(buf) != string(want) {
					return fmt.Errorf("call %d got another's bytes", call)
				}
			}
			return nil
		})
	})
}

// Pauses of every length meet each step from spinning to parked, where a wake-up could be lost.
func TestNoWakeUpIsLost(t *testing.T) {
	eachWayOfWaiting(t, func(t *testing.T, p *rxdtest.Pair) {
		concurrently(t, 2, func(side int) error {
			s := []*rxdtest.Side{p.A, p.B}[side]
			for i := range 150 {
				if i%2 == side {
					for start := time.Now(); time.Since(start) < time.Duration(i*i)*100; {
						runtime.Gosched()
					}
					if err := s.Send(s.Ctx, s.Peer, nil); err != nil {
						return err
					}
				} else if _, _, err := s.Recv(s.Ctx, nil); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

func TestShortDeadlinesLoseNothing(t *testing.T) {
	const messages = 60
	data := rxdtest.Pattern(1, 1<<20)
	message := func(i int) []byte { return data[i:][:[]int{10, 30_000, 500_000}[i%3]] }
	eachWayOfWaiting(t, func(t *testing.T, p *rxdtest.Pair) {
		sent := inBackground(func() (err error) {
			for i := 0; i < messages && err == nil; i++ {
				err = p.A.Send(p.A.Ctx, p.A.Peer, message(i))
			}
			return err
		})
		buf := make([]byte, len(data))
		for i, try := 0, 0; i < messages; try++ {
			ctx, cancel := context.WithTimeout(p.B.Ctx, time.Duration(try%20)*20*time.Microsecond)
			n, _, err := p.B.Recv(ctx, buf)
			cancel()
			if errors.Is(err, rxd.ErrCanceled) && p.B.Ctx.Err() == nil {
				clear(buf)
				continue
			}
			rxdtest.Must(t, err)
			rxdtest.Same(t, buf[:n], message(i))
			i++
		}
		rxdtest.Must(t, sent())
	})
}

func TestProgressWhileTheApplicationComputes(t *testing.T) {
	eachWayOfWaiting(t, func(t *testing.T, p *rxdtest.Pair) {
		// Nothing polls: the flag can only come through the background.
		mem := make([]byte, 8)
		r := p.B.Expose(mem, rxd.RemoteWrite)
		p.A.Start(rxd.Op{Kind: rxd.OpWrite, Flags: rxd.More, Key: r.Key(), Buf: []byte{1}})
		for rxdtest.Snapshot(r)[0] == 0 {
			rxdtest.Must(t, p.A.Ctx.Err())
		}
	})
}

func TestManualProgress(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{ManualProgress: true})
	p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: 1, Buf: []byte("manual")})
	time.Sleep(20 * time.Millisecond)
	if n := p.B.Stats().Link.RxPackets; n != 0 {
		t.Fatalf("an endpoint that nobody drives read %d packets", n)
	}
	received := inBackground(func() error {
		_, _, err := p.B.Recv(p.B.Ctx, make([]byte, 6))
		return errors.Join(err, p.B.Close())
	})
	p.A.Want(1, nil)
	rxdtest.Must(t, received())
}

func TestDepthsAndWaitRoom(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{TxDepth: 2, RxDepth: 2})
	for _, op := range []rxd.Op{{Kind: rxd.OpSend, Peer: p.A.Peer}, {Kind: rxd.OpRecv}} {
		if n, err := p.A.Post(op, op, op); n != 2 || err != rxd.ErrAgain { //nolint:errorlint // it is promised bare
			t.Fatalf("%v: Post took %d: %v", op.Kind, n, err)
		}
		p.B.Run(rxd.Op{Kind: rxd.OpSend})
		p.A.Sync() // Do needs no room

		ctx, cancel := context.WithTimeout(p.A.Ctx, 5*time.Millisecond)
		wantErrorSaying(t, p.A.WaitRoom(ctx, op.Peer), context.DeadlineExceeded) // the entries are unread
		cancel()
		room := inBackground(func() error { return p.A.WaitRoom(p.A.Ctx, op.Peer) })
		p.A.Want(0, nil)
		p.A.Want(0, nil)
		rxdtest.Must(t, room())
	}
}

func TestInjectWaitsForRoomWithoutReading(t *testing.T) {
	const messages = 2000
	p := rxdtest.Loopback(t, rxd.Config{TxDepth: 8})
	concurrently(t, 2, func(side int) (err error) {
		buf := make([]byte, 8)
		for i := uint64(0); i < messages && err == nil; i++ {
			if side == 0 {
				binary.LittleEndian.PutUint64(buf, i)
				for err = p.A.Inject(p.A.Peer, buf); errors.Is(err, rxd.ErrAgain); err = p.A.Inject(p.A.Peer, buf) {
					if err := p.A.WaitRoom(p.A.Ctx, p.A.Peer); err != nil {
						return err
					}
				}
				continue
			}
			_, _, err = p.B.Recv(p.B.Ctx, buf)
			if err == nil && binary.LittleEndian.Uint64(buf) != i {
				err = fmt.Errorf("message %d is %v", i, buf)
			}
		}
		return err
	})
}

func TestSharedQueueAndVector(t *testing.T) {
	const n = 4
	cfg := rxd.Config{Addr: anyLoopbackPort, AV: av.New(), TxCQ: cq.New(1), RxCQ: cq.New(1)}
	var eps []*rxd.Endpoint
	for range n {
		eps = append(eps, rxdtest.Open(t, cfg))
	}
	for i, from := range eps {
		for j, to := range eps {
			_, err := from.Post(
				rxd.Op{Kind: rxd.OpSend, Peer: rxdtest.Handle(t, from, to), Buf: []byte{byte(i*n + j)}},
				rxd.Op{Kind: rxd.OpRecv, Peer: rxdtest.Handle(t, from, to), Flags: rxd.Alloc, ID: uint64(j*n + i)},
			)
			rxdtest.Must(t, err)
		}
	}
	ctx, entry := rxdtest.Context(t), make([]cq.Entry, 1)
	for left := 2 * n * n; left > 0; {
		var got int
		select {
		case <-cfg.TxCQ.Ready():
			got = cfg.TxCQ.Read(entry)
			if entry[0].Flags != rxd.Send || entry[0].Err != nil {
				t.Fatalf("TxCQ has %+v", entry[0])
			}
		case <-cfg.RxCQ.Ready():
			got = cfg.RxCQ.Read(entry)
			rxdtest.Same(t, entry[0].Buf, []byte{byte(entry[0].ID)})
		case <-ctx.Done():
			t.Fatalf("%d entries never came", left)
		}
		left -= got
	}
}

func TestCloseEndsEveryWait(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{TxDepth: 1})
	var counter cq.Counter
	big := make([]byte, 1<<20)
	p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: 1, Buf: big, Counter: &counter})
	_, err := p.A.PostAfter(&counter, 9, rxd.Op{Kind: rxd.OpRecv, ID: 2})
	rxdtest.Must(t, err)
	waits := []func() error{
		inBackground(func() error { return p.A.Send(p.A.Ctx, p.A.Peer, big) }),
		inBackground(func() error { _, _, err := p.A.Recv(p.A.Ctx, nil); return err }),
		inBackground(func() error { return p.A.WaitRoom(p.A.Ctx, p.A.Peer) }),
		inBackground(func() error { return counter.Wait(p.A.Ctx, 1) }),
	}
	rxdtest.Must(t, p.A.Close())
	for _, wait := range waits {
		wantErrorSaying(t, wait(), net.ErrClosed)
	}
	p.A.Want(1, net.ErrClosed)
	p.A.Want(2, net.ErrClosed)

	_, postErr := p.A.Post(rxd.Op{Kind: rxd.OpRecv})
	_, waitErr := p.A.TxCQ().Wait(p.A.Ctx, make([]cq.Entry, 1))
	_, registerErr := p.A.Register(nil, rxd.RemoteRead)
	for _, err := range []error{postErr, waitErr, registerErr, p.A.Inject(p.A.Peer, nil), p.A.Shutdown(p.A.Ctx), p.A.Close()} {
		wantErrorSaying(t, err, net.ErrClosed)
	}
	if _, ok := p.A.PeerStats(p.A.Peer); ok || p.A.Stats().Peers != 0 || p.A.Cancel(1) != 0 || p.A.Info().TxDepth != 1 {
		t.Errorf("a closed endpoint has state left: %+v", p.A.Stats())
	}
}

func TestCloseRacesWithEverything(t *testing.T) {
	for round := range 12 {
		p := rxdtest.Loopback(t, rxd.Config{})
		key := p.B.Expose(make([]byte, 200_000), rxd.RemoteRead|rxd.RemoteWrite).Key()
		var done atomic.Int64
		concurrently(t, 10, func(i int) error {
			if i >= 8 {
				for done.Load() < int64(round*round/2) && p.A.Ctx.Err() == nil {
					runtime.Gosched()
				}
				if s := []*rxdtest.Side{p.A, p.B}[i%2]; round%3 != i%2 {
					return s.Close()
				}
				ctx, cancel := context.WithTimeout(p.A.Ctx, 5*time.Millisecond)
				defer cancel()
				_ = []*rxdtest.Side{p.A, p.B}[i%2].Shutdown(ctx) // it may or may not get its work done
				return nil
			}
			s, op := p.A, rxd.Op{Kind: rxd.OpSend + rxd.Kind(i%4), Peer: p.A.Peer, Buf: make([]byte, 100+i/4*150_000)}
			if op.Kind == rxd.OpRecv {
				s, op.Peer, op.Buf = p.B, av.Any, make([]byte, 200_000)
			} else if op.Kind != rxd.OpSend {
				op.Key = key
			}
			for ; ; done.Add(1) {
				if _, err := s.Do(s.Ctx, op); errors.Is(err, net.ErrClosed) || errors.Is(err, rxd.ErrUnreachable) {
					clear(op.Buf)
					return nil
				} else if err != nil {
					return err
				}
			}
		})
	}
}

func TestShutdownFinishesWhatWasAccepted(t *testing.T) {
	events := make(chan rxd.PeerEvent, 2)
	p := rxdtest.Join(t,
		rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort}),
		rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort, OnPeer: func(e rxd.PeerEvent) { events <- e }}))
	data := rxdtest.Pattern(1, 1<<20)
	p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: 1, Buf: data}, rxd.Op{Kind: rxd.OpRecv, ID: 2})
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: p.B.Peer, ID: 3})
	shutdown := inBackground(func() error { return p.A.Shutdown(p.A.Ctx) })
	rxdtest.Eventually(t, "new work is refused", func() bool { return errors.Is(p.A.WaitRoom(p.A.Ctx, av.Any), net.ErrClosed) })

	rxdtest.Same(t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, data)
	rxdtest.Must(t, shutdown())
	p.A.Want(1, nil)
	p.A.Want(2, net.ErrClosed)
	wantErrorSaying(t, p.B.Next(3).Err, rxd.ErrUnreachable, "closed", p.A.LocalAddr().String())
	for _, want := range []error{nil, rxd.ErrUnreachable} {
		if e := <-events; !errors.Is(e.Err, want) || e.Peer != p.B.Peer || e.Addr != p.A.LocalAddr() {
			t.Errorf("got the event %+v, want one with the error %v", e, want)
		}
	}
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, ID: 1})
	ctx, cancel := context.WithTimeout(p.A.Ctx, 10*time.Millisecond)
	defer cancel()
	wantErrorSaying(t, p.A.Shutdown(ctx), context.DeadlineExceeded)
	p.A.Want(1, net.ErrClosed)
}
