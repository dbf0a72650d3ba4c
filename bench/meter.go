package main

import (
	"maps"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/udpfab/udpfab/rxd"
)

// A meter counts a process's work. It is safe for concurrent use.
type meter struct {
	ops, bytes atomic.Int64

	mu        sync.Mutex
	trips     *hdrhistogram.Histogram // nanoseconds
	flowBytes []*atomic.Int64
	lastDone  time.Time
	stall     time.Duration

	// A program sets these before it is ready.
	endpoints []*rxd.Endpoint // whose packets are counted
	gauges    func() metrics  // read at the end of the measured time
}

func newMeter() *meter {
	return &meter{trips: hdrhistogram.New(1, int64(time.Minute), 3), gauges: func() metrics { return nil }}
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
	m.stall = max(m.stall, now.Sub(m.lastDone))
	m.lastDone = now
}

func (m *meter) newFlow() *atomic.Int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.flowBytes = append(m.flowBytes, new(atomic.Int64))
	return m.flowBytes[len(m.flowBytes)-1]
}

// trip notes one round trip, and the bytes that it moved.
func (m *meter) trip(d time.Duration, bytes int) {
	m.count(1, bytes)
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.trips.RecordValue(int64(min(d, time.Minute))) // within its range
}

// measure returns this process's figures for the time that wait takes.
func (m *meter) measure(wait func()) metrics {
	sentBefore, resentBefore := m.packets()
	var memBefore, mem runtime.MemStats
	runtime.ReadMemStats(&memBefore)
	m.mu.Lock()
	m.trips.Reset()
	m.stall, m.lastDone = 0, time.Now()
	for _, f := range m.flowBytes {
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
	if sent, again := m.packets(); sent > sentBefore {
		r[packetsSent], r[resends] = sent-sentBefore, again-resentBefore
	}
	maps.Copy(r, m.gauges())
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
	for _, f := range m.flowBytes {
		x := float64(f.Load())
		sum, squares = sum+x, squares+x*x
	}
	if len(m.flowBytes) > 1 && sum > 0 {
		r[jain] = sum * sum / (float64(len(m.flowBytes)) * squares)
	}
}

func (m *meter) packets() (sent, resent float64) {
	for _, ep := range m.endpoints {
		s := ep.Stats()
		sent += float64(s.PacketsSent)
		resent += float64(s.Retransmits)
	}
	return sent, resent
}

// watch has the process count an endpoint's packets, and greet with its port.
func (p *process) watch(ep *rxd.Endpoint) {
	p.greetWith(ep.LocalAddr().Port())
	p.endpoints = append(p.endpoints, ep)
}
