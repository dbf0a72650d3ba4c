package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// patience is how long an operation may take before it counts as lost.
const patience = time.Minute

// setup is a worker's argument.
type setup struct {
	options
	Addrs [workers]netip.AddrPort
	Self  int
	Seed  uint64 // also tells the lives of a worker apart
}

// A report is a worker's answer to each line on its input.
type report struct {
	// Since the last report.
	Operations, Bytes, Failed int64
	Failure                   string // the first

	Heap, Goroutines, Descriptors, Peers int
}

func (r *report) add(other report) {
	r.Operations += other.Operations
	r.Bytes += other.Bytes
	r.Failed += other.Failed
	r.Failure = cmp.Or(r.Failure, other.Failure)
}

// A worker runs streams of operations to every worker, itself included, and
// serves theirs. It exits as soon as it sees anything wrong.
type worker struct {
	setup
	ep      *rxd.Endpoint
	streams []*stream
	ids     atomic.Uint64

	mu    sync.Mutex
	tally report
}

// A stream repeats one kind of round with one peer, on a goroutine of its own.
type stream struct {
	*worker
	name    string
	peer    av.Addr
	rng     *rand.Rand
	entries chan cq.Entry
	clean   atomic.Int64 // rounds in which nothing failed
}

var workerProgram = testnet.Register("soak-worker", func(args []string) error {
	w := new(worker)
	check(json.Unmarshal([]byte(args[0]), &w.setup))
	cfg := rxd.Config{Addr: w.Addrs[w.Self].String(), PeerTimeout: peerTimeout, Paths: w.Paths}
	if w.Sealed {
		cfg.Secret = noise[:rxd.SecretLen]
	}
	if w.TLS {
		cfg.TLS = testca.New("soak").Config(fmt.Sprint("worker-", w.Self), w.Addrs[w.Self].Addr().String())
	}
	w.ep = must(rxd.Open(cfg))
	go w.dispatch()
	for i, peer := range w.lendMemory() {
		w.repeat("messages", i, peer, (&sender{tag: anySizeTag | uint64(w.Self)}).round)
		w.repeat("injected messages", i, peer, (&sender{tag: injectedTag | uint64(w.Self)}).round)
		w.repeat("remote memory", i, peer, new(borrower).round)
		go w.newStream("receives", i, peer).receiveSingly(anySizeTag | uint64(i))
		go w.newStream("multiple receives", i, peer).receiveMany(injectedTag | uint64(i))
	}
	w.runLayers(cfg)
	fmt.Println("ready")
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		check(json.NewEncoder(os.Stdout).Encode(w.report()))
	}
	return nil
})

func (w *worker) newStream(name string, number int, peer av.Addr) *stream {
	return &stream{
		worker: w, name: fmt.Sprintf("%s with worker %d", name, number), peer: peer,
		rng: rand.New(rand.NewPCG(w.Seed, w.ids.Add(1))), entries: make(chan cq.Entry, batchSize),
	}
}

func (w *worker) repeat(name string, number int, peer av.Addr, round func(*stream) (clean bool)) {
	s := w.newStream(name, number, peer)
	w.streams = append(w.streams, s)
	go func() {
		// The pauses let the endpoint park now and then. Its own address has no
		// network to slow it, and would take the processor from the rest.
		pause := 5 * time.Millisecond
		if number == w.Self {
			pause *= 10
		}
		for ; ; time.Sleep(time.Duration(s.rng.Int64N(int64(pause)))) {
			if round(s) {
				s.clean.Add(1)
			}
		}
	}()
}

func (s *stream) fatalf(format string, args ...any) {
	log.Fatalf("worker %d: %s: %s\n%+v", s.Self, s.name, fmt.Sprintf(format, args...), s.ep.Stats())
}

func (s *stream) check(err error) {
	if err != nil {
		s.fatalf("%v", err)
	}
}

// ordinaryDescriptors covers four endpoints with all their spare ports, which come and go.
const ordinaryDescriptors = 430

// report waits until each stream has done a clean round that began after the call.
func (w *worker) report() report {
	var wanted []int64
	for _, s := range w.streams {
		wanted = append(wanted, s.clean.Load()+2)
	}
	start := time.Now()
	for i, s := range w.streams {
		for ; s.clean.Load() < wanted[i]; time.Sleep(time.Millisecond) {
			if time.Since(start) > patience+time.Second {
				s.fatalf("no round has succeeded for %v", patience)
			}
		}
	}
	w.mu.Lock()
	r := w.tally
	w.tally = report{}
	w.mu.Unlock()

	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	open := must(os.ReadDir("/proc/self/fd"))
	r.Heap, r.Goroutines, r.Descriptors = int(m.HeapAlloc), runtime.NumGoroutine(), max(len(open), ordinaryDescriptors)
	r.Peers = w.ep.Stats().Peers + w.ep.AV().Len()
	return r
}

func (w *worker) count(r report) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tally.add(r)
}

// succeeded counts an operation. Whether its peer had a reason to be gone is
// the supervisor's to judge.
func (s *stream) succeeded(err error) bool {
	switch {
	case err == nil:
		s.count(report{Operations: 1})
	case errors.Is(err, rxd.ErrUnreachable), errors.Is(err, rxd.ErrPeerRestarted), errors.Is(err, rxd.ErrAccess),
		errors.Is(err, rxd.ErrNotSent): // It was behind a write that failed in one of those ways.
		s.countFailure(err)
	default:
		s.fatalf("%v", err)
	}
	return err == nil
}

func (s *stream) countFailure(err error) {
	s.count(report{Operations: 1, Failed: 1, Failure: fmt.Sprintf("worker %d, %s: %v", s.Self, s.name, err)})
}

// dispatch hands each entry to the stream that posted its operation.
func (w *worker) dispatch() {
	entries := make([]cq.Entry, 64)
	for {
		n := must(w.ep.TxCQ().Wait(context.Background(), entries))
		for _, e := range entries[:n] {
			if s, ok := e.Context.(*stream); ok {
				s.entries <- e
			} else if e.Flags != rxd.Remote|rxd.Write|rxd.HasData || e.Data != ^uint64(e.Len) {
				log.Fatalf("worker %d: an entry that is neither ours nor a write's: %+v\n%+v", w.Self, e, w.ep.Stats())
			}
		}
	}
}

// run posts up to batchSize operations and returns their entries, in the same order.
func (s *stream) run(post func(...rxd.Op) (int, error), ops ...rxd.Op) (entries []cq.Entry, clean bool) {
	n := uint64(len(ops))
	first := s.ids.Add(n) - n + 1
	for i := range ops {
		ops[i].Peer, ops[i].Context, ops[i].ID = s.peer, s, first+uint64(i)
	}
	_, err := post(ops...)
	s.check(err)
	entries, clean = make([]cq.Entry, n), true
	timeout := time.After(patience)
	for range n {
		select {
		case e := <-s.entries:
			if e.ID-first >= n || entries[e.ID-first].ID != 0 {
				s.fatalf("operation %d completed twice", e.ID)
			}
			entries[e.ID-first] = e
			clean = s.succeeded(e.Err) && clean
		case <-timeout:
			peer, _ := s.ep.PeerStats(s.peer)
			s.fatalf("an operation has not completed in %v: %+v", patience, peer)
		}
	}
	return entries, clean
}

// noise is the same in every worker. All data is cut from it.
var noise = rxdtest.Pattern(0, 2*maxSize)

const maxSize = 1 << 20

// cut returns n bytes of noise, from a place that at picks.
func cut(at uint64, n int) []byte { return noise[at%maxSize:][:n] }

// size favours small sizes, and gives each power of two its turn.
func (s *stream) size(limit int) int { return s.rng.IntN(min(limit, s.Largest)>>s.rng.IntN(17) + 1) }

func (s *stream) wantSame(what string, got, want []byte) {
	if string(got) != string(want) {
		s.fatalf("%s of %d bytes has the wrong %d", what, len(want), len(got))
	}
	s.count(report{Bytes: int64(len(got))})
}
