// Soak runs every kind of operation, connections and calls among three processes in two namespaces,
// under loss, partitions, stops and restarts, and checks all data as it goes.
//
//	go run ./internal/cmd/soak [-for 20m] [-seed N] [-paths N] [-sealed | -tls]
//
// It fails on a wrong byte, on a message that was repeated or that succeeded
// and never arrived, on an error that no fault explains, on an operation that
// never ends, and on memory that is not flat. It needs Linux, but not root.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

func main() {
	testnet.Init()
	opts := options{Largest: maxSize}
	flag.DurationVar(&opts.length, "for", 20*time.Minute, "how long to run; every fault comes at least once")
	flag.Uint64Var(&opts.seed, "seed", rand.Uint64(), "the seed for the order of faults and for the operations")
	flag.BoolVar(&opts.Sealed, "sealed", false, "encrypt the traffic with a secret")
	flag.BoolVar(&opts.TLS, "tls", false, "encrypt it with certificates")
	flag.IntVar(&opts.Paths, "paths", 1, "stripe each session over so many paths")
	flag.Parse()
	if flag.NArg() > 0 || opts.Sealed && opts.TLS {
		flag.Usage()
		os.Exit(2)
	}
	log.SetFlags(0)
	check(testnet.Run(func(t testnet.TB) { soak(t, opts, log.New(os.Stdout, "", 0).Printf) }))
}

// check ends the process at an error that no fault can explain.
func check(err error) {
	if err != nil {
		log.Fatal("soak: ", err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// options are the command's. The workers get the exported ones.
type options struct {
	length      time.Duration
	seed        uint64
	Sealed, TLS bool
	Largest     int // bytes in an operation, up to maxSize
	Paths       int
}

const (
	workers     = 3
	restarted   = workers - 1 // the others live throughout, so that a leak can show
	peerTimeout = 2 * time.Second
	// A fault of the first length must go unnoticed, and one of the second cannot.
	brief, lasting = peerTimeout / 10, peerTimeout * 5 / 4
)

// A supervisor makes the faults, and judges what the workers report.
type supervisor struct {
	t     testnet.TB
	rng   *rand.Rand
	net   *testnet.Pair
	setup setup
	hosts [workers]*testnet.Host
	procs [workers]*testnet.Process

	total   report
	history [restarted][]report
}

// A fault does its harm and ends it. Operations may fail only if it is fatal.
type fault struct {
	name  string
	fatal bool
	run   func(*supervisor)
}

var faults = []fault{
	{"no fault", false, func(*supervisor) { time.Sleep(brief) }},
	{"1% loss", false, func(s *supervisor) { s.workUnder(s.net.Loss(0.01)) }},
	{"10% loss", false, func(s *supervisor) { s.workUnder(s.net.Loss(0.1)) }},
	{"refused sends", false, func(s *supervisor) { s.workUnder(s.net.A.RefuseSends(0.05)) }},
	{"an MTU black hole", false, func(s *supervisor) { s.workUnder(s.net.DropAbove(1400)) }},
	{"a brief partition", false, func(s *supervisor) { s.partition(brief) }},
	{"a brief stop", false, func(s *supervisor) { s.stop(brief) }},
	{"a lasting partition", true, func(s *supervisor) { s.partition(lasting) }},
	{"a lasting stop", true, func(s *supervisor) { s.stop(lasting) }},
	{"a restart", true, func(s *supervisor) {
		s.procs[restarted].Kill()
		s.start(restarted)
	}},
}

func soak(t testnet.TB, opts options, logf func(string, ...any)) {
	s := &supervisor{t: t, rng: rand.New(rand.NewPCG(opts.seed, 0)), net: testnet.NewPair(t, testnet.Config{PerPacket: true})}
	s.setup.options, s.hosts = opts, [...]*testnet.Host{s.net.A, s.net.B, s.net.B}
	for i := range workers {
		s.setup.Addrs[i] = netip.AddrPortFrom(s.hosts[i].IPv4, uint16(9000+i))
	}
	logf("seed %d", opts.seed)
	for i := range workers {
		s.start(i)
	}
	s.settle("the start")

	start := time.Now()
	for cycle := 1; cycle == 1 || time.Since(start) < opts.length; cycle++ {
		for _, i := range s.rng.Perm(len(faults)) {
			f := faults[i]
			f.run(s)
			if !f.fatal {
				s.wantNoFailure(f.name)
			} else if s.settle(f.name) == 0 {
				t.Fatalf("no operation failed after %s", f.name)
			}
		}
		last := s.history[0][len(s.history[0])-1]
		logf("%v: %d faults, %d operations, %d MiB checked, %d failed for a cause; heap %d KiB",
			time.Since(start).Round(time.Second), cycle*len(faults), s.total.Operations, s.total.Bytes>>20, s.total.Failed, last.Heap>>10)
	}
	for i, history := range s.history {
		if err := flat(history); err != nil {
			t.Fatalf("worker %d: %v", i, err)
		}
	}
	logf("passed")
}

func (s *supervisor) start(i int) {
	s.setup.Self, s.setup.Seed = i, s.rng.Uint64()
	s.procs[i] = s.hosts[i].Start(workerProgram.Command(string(must(json.Marshal(s.setup)))))
	s.procs[i].ReadLine()
}

func (s *supervisor) workUnder(f *testnet.Fault) {
	time.Sleep(brief)
	s.wantNoFailure("a lossy network")
	f.Remove()
}

func (s *supervisor) partition(d time.Duration) {
	path := []testnet.Path{s.net.Path, s.net.From(s.net.A), s.net.From(s.net.B)}[s.rng.IntN(3)]
	defer path.Partition().Remove()
	time.Sleep(d)
}

func (s *supervisor) stop(d time.Duration) {
	p := s.procs[s.rng.IntN(workers)]
	p.Pause()
	defer p.Resume()
	time.Sleep(d)
}

// settle waits until the news of a fatal fault has reached everyone, and
// returns how many operations it failed.
func (s *supervisor) settle(after string) int64 {
	return s.collect(after).Failed + s.collect(after).Failed
}

func (s *supervisor) wantNoFailure(after string) {
	if r := s.collect(after); r.Failed > 0 {
		s.t.Fatalf("%d operations failed under %s, one with: %s", r.Failed, after, r.Failure)
	}
}

// collect has every worker show that all its streams work, and sums their reports.
func (s *supervisor) collect(after string) (sum report) {
	for _, p := range s.procs {
		fmt.Fprintln(p.Stdin) // a dead worker shows below
	}
	for i, p := range s.procs {
		var r report
		line, err := p.ReadLineWithin(2 * patience)
		if err == nil {
			err = json.Unmarshal([]byte(line), &r)
		}
		if err != nil {
			s.t.Fatalf("worker %d gave no report after %s: %v", i, after, err)
		}
		sum.add(r)
		if i < len(s.history) {
			s.history[i] = append(s.history[i], r)
		}
	}
	s.total.add(sum)
	return sum
}

// flat compares the last quarter of a worker's reports with the second. The
// first is left to the pools, which grow to the most that was ever needed.
func flat(history []report) error {
	n := len(history)
	for _, m := range []struct {
		name  string
		of    func(report) int
		slack int
		least int // reports; a pool may grow at a fault that the first quarter has not had
	}{
		{"bytes of heap", func(r report) int { return r.Heap }, 4 << 20, 4 * len(faults)},
		{"goroutines", func(r report) int { return r.Goroutines }, 8, 0},
		{"descriptors", func(r report) int { return r.Descriptors }, 0, 0},
		{"sessions and handles", func(r report) int { return r.Peers }, workers, 0},
	} {
		median := func(reports []report) int {
			var values []int
			for _, r := range reports {
				values = append(values, m.of(r))
			}
			slices.Sort(values)
			return values[len(values)/2]
		}
		if early, late := median(history[n/4:n/2]), median(history[n*3/4:]); n >= m.least && late > early+m.slack {
			return fmt.Errorf("%s grew from %d to %d", m.name, early, late)
		}
	}
	return nil
}
