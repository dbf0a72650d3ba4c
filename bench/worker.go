package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A job is what one process does. Client and server get the same one, but for
// the fields that the harness fills in.
type job struct {
	Transport string // a key of transports, or "fi_pingpong"
	Pattern   pattern
	Size      int           // of a message
	Window    int           // operations in flight, where the transport has such a thing
	Flows     int           // senders, callers or contexts; zero means one
	Poll      bool          // spin instead of blocking
	Variant   string        // TCP's congestion control, our link, or libfabric's provider
	Crowd     int           // idle peers, or operations that wait to be matched
	Reply     int           // the size of a reply, if it is not Size
	Pieces    int           // in which a request is written; zero means one
	Gap       time.Duration // between a caller's calls
	Garbage   bool          // the process keeps the collector busy
	Computing int           // goroutines of the server that never block
	Deadline  time.Duration // of each call, unless zero
	Paths     int           // our side's Config.Paths
	Tagged    bool          // our side's stream has tags
	Sealed    bool
	Certified bool // our side uses Config.TLS
	Libfabric bool // our side speaks libfabric's wire

	Server  bool
	Local   []netip.Addr // this host's address on each rail
	NICs    []string
	Peer    greeting         // the server's, for a client
	Members []netip.AddrPort // of a case in which all call all
	Member  int              // this process's index in Members
	Procs   int              // GOMAXPROCS, unless zero
	Cgroup  string           // a directory, unless empty
	Profile string           // where to write a CPU profile
}

// A pattern is a kind of traffic.
type pattern string

const (
	ping       pattern = "ping"        // one message there, one back
	stream     pattern = "stream"      // messages one way, counted where they arrive
	calls      pattern = "calls"       // Flows goroutines, each making requests
	pingInBulk pattern = "ping+stream" // both between the same two endpoints
	write      pattern = "write"       // remote memory, Window operations at a time
	read       pattern = "read"
	fetchAdd   pattern = "fetch-add"
	posted     pattern = "posted"  // messages to oneself, matched among Crowd receives
	waiting    pattern = "waiting" // receives, matched among Crowd messages
)

// A greeting is the line with which a process says that it is ready.
type greeting struct {
	Addr netip.AddrPort
	Key  uint64 // of the server's memory region
}

// A transport sets up its side of a job, calls m.ready, and then works until the
// process is killed. It returns only if it fails.
type transport func(j job, m *meter) error

var transports = map[string]transport{
	"udp":           runRawUDP,
	"bare-loop":     runBareLoop,
	"tcp":           tcp.run,
	"quic-go":       quicGo.run,
	"kcp-go":        kcpGo.run,
	"net/rpc":       runNetRPC,
	"udpx":          runUDPX,
	"rxd":           runRXD,
	"rxd-open":      runRXDOpenings,
	"tls-open":      runTLSOpenings,
	"rxd-conns":     runStreamConns,
	"tcp-conns":     runTCPConns,
	"rxd-match":     runMatching,
	"rxd-crowd":     runCrowd,
	"rxd-sim":       runSimulated,
	"rxd-contexts":  runContexts,
	"rxd-requests":  runRXDRequests,
	"tcp-requests":  runTCPRequests,
	"busy-loop":     runBusyLoop,
	"rxd-heartbeat": besideMemory((*endpoint).sendHeartbeats),
	"rxd-mix":       besideMemory((*endpoint).mixAccesses),
	"rxd-rpc":       runRPCEcho,
	"grpc-echo":     runGRPCEcho,
	"rxd-overload":  runRPCOverload,
	"tcp-overload":  runTCPOverload,
	"rxd-chunks":    runRPCChunks,
	"tcp-chunks":    runTCPChunks,
	"rxd-grpcfab":   runGRPCFab,
	"rxd-protobuf":  runRPCProtobuf,
	"lean-tcp":      runLeanTCP,
}

var worker = testnet.Register("worker", func(args []string) error {
	var j job
	if err := json.Unmarshal([]byte(args[0]), &j); err != nil {
		return err
	}
	if err := j.settle(); err != nil {
		return err
	}
	m := newMeter()
	m.spawn(func() error { return fmt.Errorf("%s: %w", j.Transport, transports[j.Transport](j, m)) })
	m.spawn(func() error { return m.obey(j.Profile) })
	if err := <-m.failed; !m.reported.Load() {
		return err
	}
	return nil // the other side was killed first
})

// A meter counts a process's work. It is safe for concurrent use.
type meter struct {
	ops, bytes atomic.Int64
	failed     chan error
	reported   atomic.Bool

	mu       sync.Mutex
	trips    *hdrhistogram.Histogram // nanoseconds
	flows    []*atomic.Int64         // bytes of each
	lastDone time.Time
	stall    time.Duration

	// A transport sets these before it is ready. Counters are reported as the
	// difference over the measured time, and gauges as they are at its end.
	counters, gauges func() metrics
}

func newMeter() *meter {
	none := func() metrics { return nil }
	return &meter{failed: make(chan error), trips: hdrhistogram.New(1, int64(time.Minute), 3), counters: none, gauges: none}
}

// spawn runs f on a goroutine, and ends the process when it returns.
func (m *meter) spawn(f func() error) { go func() { m.failed <- f() }() }

func (m *meter) ready(g greeting) {
	line, _ := json.Marshal(g) // it has no field that can fail
	fmt.Printf("%s\n", line)
}

// count notes finished operations. It is cheap, but loops that finish millions a
// second call it once a batch.
func (m *meter) count(ops, bytes int) {
	m.ops.Add(int64(ops))
	m.bytes.Add(int64(bytes))
}

// progress notes that data has arrived, to find the longest time without any.
func (m *meter) progress() {
	now := time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.lastDone.IsZero() {
		m.stall = max(m.stall, now.Sub(m.lastDone))
	}
	m.lastDone = now
}

func (m *meter) newFlow() *atomic.Int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.flows = append(m.flows, new(atomic.Int64))
	return m.flows[len(m.flows)-1]
}

// trip notes one round trip.
func (m *meter) trip(d time.Duration) {
	m.ops.Add(1)
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.trips.RecordValue(int64(min(d, time.Minute))) // within its range
}

// timeTrips calls f over and over, timing each call.
func (m *meter) timeTrips(f func() error) error {
	epoch := time.Now()
	for {
		start := time.Since(epoch)
		if err := f(); err != nil {
			return err
		}
		m.trip(time.Since(epoch) - start)
	}
}

// obey measures from one line of input to the next and prints the result. The
// work goes on until the input ends, so that the other side is not disturbed.
func (m *meter) obey(profile string) error {
	in := bufio.NewScanner(os.Stdin)
	if !in.Scan() {
		return in.Err()
	}
	if profile != "" {
		f, err := os.Create(profile)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
	}
	result := m.measure(func() { in.Scan() })
	pprof.StopCPUProfile()
	m.reported.Store(true)
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		return err
	}
	in.Scan()
	return in.Err()
}

// measure returns this process's figures for the time that wait takes.
func (m *meter) measure(wait func()) metrics {
	before := m.counters()
	var memBefore, mem runtime.MemStats
	runtime.ReadMemStats(&memBefore)
	m.mu.Lock()
	m.trips.Reset()
	m.stall, m.lastDone = 0, time.Now()
	for _, f := range m.flows {
		f.Store(0)
	}
	m.mu.Unlock()
	start, cpu, ops, bytes := time.Now(), cpuTime(), m.ops.Load(), m.bytes.Load()

	wait()

	seconds := time.Since(start).Seconds()
	cpu, ops, bytes = cpuTime()-cpu, m.ops.Load()-ops, m.bytes.Load()-bytes
	runtime.ReadMemStats(&mem)
	r := metrics{"seconds": seconds, cpuPercent: 100 * cpu.Seconds() / seconds}
	m.summarize(r)
	if ops > 0 {
		r[opsPerSecond] = float64(ops) / seconds
		r[nsPerOp] = 1e9 / r[opsPerSecond]
		r[allocs] = float64(mem.Mallocs-memBefore.Mallocs) / float64(ops)
	}
	if bytes > 0 {
		r[gbps] = float64(bytes) * 8 / 1e9 / seconds
	}
	for name, v := range m.counters() {
		r[name] = v - before[name]
	}
	for name, v := range m.gauges() {
		r[name] = v
	}
	return r
}

func (m *meter) summarize(r metrics) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if n := m.trips.TotalCount(); n > 0 {
		r[trips] = float64(n)
		r[mean] = m.trips.Mean() / 1e3
		r[p50] = float64(m.trips.ValueAtPercentile(50)) / 1e3
		r[p99] = float64(m.trips.ValueAtPercentile(99)) / 1e3
	}
	if m.stall > 0 {
		r[stall] = max(m.stall, time.Since(m.lastDone)).Seconds() * 1e3
	}
	var sum, squares float64
	for _, f := range m.flows {
		x := float64(f.Load())
		sum, squares = sum+x, squares+x*x
	}
	if len(m.flows) > 1 && sum > 0 {
		r[jain] = sum * sum / (float64(len(m.flows)) * squares)
	}
}

// payload returns a message whose pages are real. Untouched memory is all one
// page of zeros, which never leaves the cache.
func payload(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(i) | 1
	}
	return b
}

// bindAddr is any port of the host's first address.
func (j job) bindAddr() string { return netip.AddrPortFrom(j.Local[0], 0).String() }
