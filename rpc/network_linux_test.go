package rpc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// serverProgram serves at an address. Its method "record" appends the first
// eight bytes of the request to a file, which outlasts a kill, and then echoes.
var serverProgram = testnet.Register("server", func(args []string) error {
	journal, err := os.OpenFile(args[1], os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	n, err := Open(rxd.Config{Addr: args[0]})
	if err != nil {
		return err
	}
	n.Handle("record", func(_ context.Context, r *Request) ([]byte, error) {
		_, err := journal.Write(r.Body[:8])
		time.Sleep(time.Duration(r.Body[8]) * 10 * time.Microsecond)
		return r.Body, err
	})
	n.Handle("hang", func(ctx context.Context, _ *Request) ([]byte, error) {
		fmt.Println("hanging")
		<-ctx.Done()
		return nil, nil
	})
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
})

// clientProgram calls the method "gate" with no deadline, and prints how that went.
var clientProgram = testnet.Register("client", func(args []string) error {
	n, err := Open(rxd.Config{PeerTimeout: time.Hour})
	if err != nil {
		return err
	}
	to, err := n.Endpoint().AV().Resolve(context.Background(), args[0])
	if err != nil {
		return err
	}
	_, err = n.Call(context.Background(), to, "gate", nil, nil)
	fmt.Printf("restarted: %v, not sent: %v\n", errors.Is(err, rxd.ErrPeerRestarted), errors.Is(err, ErrNotSent))
	return nil
})

// A site is a client on one host, and a server process on another.
type site struct {
	*client
	net     *testnet.Pair
	addr    netip.AddrPort
	journal string
	process *testnet.Process
}

func newSite(t *testing.T, cfg rxd.Config) *site {
	s := &site{net: testnet.NewPair(t, testnet.Config{PerPacket: true}), journal: filepath.Join(t.TempDir(), "journal")}
	s.addr = netip.AddrPortFrom(s.net.B.IPv4, 9000)
	s.client = &client{Node: openIn(t, s.net.A, cfg), t: t, ctx: rxdtest.Context(t)}
	var err error
	s.server, err = s.ep.AV().Insert(s.addr)
	rxdtest.Must(t, err)
	s.startServer()
	return s
}

func openIn(t *testing.T, h *testnet.Host, cfg rxd.Config) (n *Node) {
	cfg.Addr = netip.AddrPortFrom(h.IPv4, 0).String()
	h.Do(func() { n = openNode(t, cfg) })
	return n
}

func (s *site) startServer() {
	s.process = s.net.B.Start(serverProgram.Command(s.addr.String(), s.journal))
	s.process.ReadLine()
}

// runs returns how often the servers have run each call to "record".
func (s *site) runs() map[uint64]int {
	journal, err := os.ReadFile(s.journal)
	rxdtest.Must(s.t, err)
	runs := make(map[uint64]int)
	for serial := range slices.Chunk(journal, 8) {
		runs[binary.LittleEndian.Uint64(serial)]++
	}
	return runs
}

func TestAtMostOnceThroughLossKillsAndRestarts(t *testing.T) {
	var sessionsEnded atomic.Uint64
	s := newSite(t, rxd.Config{PeerTimeout: time.Second, OnPeer: func(e rxd.PeerEvent) {
		if e.Err != nil {
			sessionsEnded.Add(1)
		}
	}})
	s.net.Loss(0.05)
	var (
		serials, succeeded, unsent, unsure atomic.Uint64

		outcomes sync.Map // the error of each call, by its serial number
		callers  sync.WaitGroup
		stop     atomic.Bool
	)
	callOnce := func(rng *rand.Rand) {
		serial := serials.Add(1)
		request := rxdtest.Pattern(int(serial), 16<<rng.IntN(13))
		binary.LittleEndian.PutUint64(request, serial)
		ctx := t.Context()
		if rng.IntN(3) == 0 {
			var cancel func()
			ctx, cancel = context.WithTimeout(ctx, 10*time.Microsecond<<rng.IntN(11))
			defer cancel()
		}
		reply, err := s.Call(ctx, s.server, "record", request, nil)
		outcomes.Store(serial, err)
		switch {
		case errors.Is(err, ErrNotSent):
			unsent.Add(1)
		case err != nil:
			unsure.Add(1)
		case slices.Equal(reply, request):
			succeeded.Add(1)
		default:
			t.Errorf("call %d got a reply that is not its own", serial)
		}
	}
	stopCallers := func() {
		stop.Store(true)
		callers.Wait()
	}
	t.Cleanup(stopCallers)
	for seed := range 16 {
		callers.Go(func() {
			for rng := rand.New(rand.NewPCG(uint64(seed), 0)); !stop.Load(); {
				callOnce(rng)
			}
		})
	}
	awaitMore := func(what string, count *atomic.Uint64, more uint64) {
		want := count.Load() + more
		rxdtest.Eventually(t, what, func() bool { return count.Load() >= want })
	}

	for round := range 6 {
		awaitMore("calls succeed", &succeeded, 80)
		switch round {
		case 2: // the client gives up a server that goes on to run what it has
			silence := s.net.From(s.net.B).Partition()
			awaitMore("the client gives up", &sessionsEnded, 1)
			silence.Remove()
		case 4: // the server stays away until calls fail for want of a session
			s.process.Kill()
			awaitMore("calls fail unsent", &unsent, 3)
			s.startServer()
		default:
			s.process.Kill()
			s.startServer()
		}
	}
	awaitMore("calls succeed", &succeeded, 80)
	stopCallers()
	wantNothingLeft(t, s.Node)
	s.process.Kill()

	runs := s.runs()
	for serial, outcome := range outcomes.Range {
		err, _ := outcome.(error)
		n := runs[serial.(uint64)]
		if n > 1 || n == 0 && err == nil || n == 1 && errors.Is(err, ErrNotSent) {
			t.Errorf("call %d ran %d times, and its error was %v", serial, n, err)
		}
	}
	if unsure.Load() == 0 {
		t.Error("no call failed after it was sent, so the test has shown nothing")
	}
	t.Logf("%d calls succeeded, %d were not sent and %d may have run", succeeded.Load(), unsent.Load(), unsure.Load())
}

func TestCallFailsWithItsServer(t *testing.T) {
	for _, want := range []error{rxd.ErrUnreachable, rxd.ErrPeerRestarted} {
		t.Run(want.Error(), func(t *testing.T) {
			t.Parallel()
			restarts, timeout := errors.Is(want, rxd.ErrPeerRestarted), 2*time.Second
			if restarts {
				timeout = 10 * time.Second
			}
			s := newSite(t, rxd.Config{PeerTimeout: timeout})
			result := s.begin(t.Context(), "hang", nil)
			s.process.ReadLine()
			// Without this an ICMP error could end the session before the restart.
			silence := s.net.Partition()
			s.process.Kill()
			if restarts {
				s.startServer()
			}
			silence.Remove()
			wantMayHaveRun(t, await(t, "the call to fail", result), want)
			wantNothingLeft(t, s.Node)
		})
	}
}

func TestFirstCallAfterACrashIsNotInDoubt(t *testing.T) {
	t.Parallel()
	s := newSite(t, rxd.Config{PeerTimeout: time.Hour})
	request := make([]byte, 9)
	for _, restarts := range []bool{true, false} {
		rxdtest.Must(t, s.try(s.ctx, "record", request))
		s.process.Kill()
		time.Sleep(time.Second) // A call that closely follows another leaves without a ping.
		if restarts {
			s.startServer()
		}
	}
	wantNotSent(t, s.try(s.ctx, "record", request), rxd.ErrUnreachable)
}

func TestDeadlineRunsFromTheRequestsArrival(t *testing.T) {
	t.Parallel()
	s := newSite(t, rxd.Config{})
	request := make([]byte, 9)
	rxdtest.Must(t, s.try(s.ctx, "record", request))
	s.process.Pause()
	time.Sleep(20 * time.Millisecond) // for the signal to take effect
	binary.LittleEndian.PutUint64(request, 1)
	// The caller does not give up, so only the server's own reckoning can end the call.
	result := s.begin(unwatchedDeadline{s.ctx, time.Now().Add(200 * time.Millisecond)}, "record", request)
	time.Sleep(400 * time.Millisecond)
	s.process.Resume()
	wantMayHaveRun(t, <-result, context.DeadlineExceeded)
	if s.runs()[1] != 0 {
		t.Error("the handler ran after its deadline")
	}
}

func TestSlowHandlerKeepsItsSession(t *testing.T) {
	t.Parallel()
	// The server forgets an idle session after six times its PeerTimeout.
	const timeout = 400 * time.Millisecond
	for attempt := 1; ; attempt++ {
		server := openNode(t, rxd.Config{PeerTimeout: timeout})
		g, c := addGate(t, server), openClient(t, server)
		result := c.begin(c.ctx, "gate", nil)
		served := g.next()
		time.Sleep(7 * timeout)
		if served.Err() == nil {
			g.open()
			rxdtest.Must(t, <-result)
			return
		}
		// A loaded machine can stall the client for a whole timeout.
		if attempt == 3 {
			t.Fatalf("the session ended during the handler: %v", <-result)
		}
	}
}

func TestDeadCallerEndsItsHandler(t *testing.T) {
	t.Parallel()
	net := testnet.NewPair(t, testnet.Config{})
	server := openIn(t, net.B, rxd.Config{PeerTimeout: time.Second})
	g := addGate(t, server)
	caller := net.A.Start(clientProgram.Command(server.ep.LocalAddr().String()))
	served := g.next()
	caller.Kill()
	await(t, "the handler's context to end", served.Done())
	g.open()
	wantNothingLeft(t, server)
}

func TestCallerThatWasPausedLearnsThatItsCallIsGone(t *testing.T) {
	t.Parallel()
	const timeout = time.Second
	net := testnet.NewPair(t, testnet.Config{})
	server := openIn(t, net.B, rxd.Config{PeerTimeout: timeout})
	g := addGate(t, server)
	caller := net.A.Start(clientProgram.Command(server.ep.LocalAddr().String()))
	served := g.next()
	time.Sleep(timeout / 10) // for the request's ack
	caller.Pause()
	// After half of the server's lease, the caller's endpoint no longer counts on the session.
	time.Sleep(3*timeout + timeout/4)
	await(t, "the handler's context to end", served.Done())
	caller.Resume()
	got, err := caller.ReadLineWithin(rxdtest.Patience)
	if want := "restarted: true, not sent: false"; got != want {
		t.Errorf("the caller printed %q (%v), want %q", got, err, want)
	}
}
