package main

import (
	"maps"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A meter counts a process's work. It is safe for concurrent use.
type meter struct {
	ops, bytes atomic.Int64

	mu        sync.Mutex
	trips     *hdrhistogram.Histogram // nanoseconds
	flowBytes []*atomic.Int64
	lastDone  time.Time
	stall     time.Duration

	// A program sets these before it is ready. Counters are reported as the
	// difference over the measured time, and gauges as they are at its end.
	counters []func() metrics // of each endpoint
	gauges   func() metrics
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
	if !m.lastDone.IsZero() {
		m.stall = max(m.stall, now.Sub(m.lastDone))
	}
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
	before := m.sumCounters()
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
	for name, v := range m.sumCounters() {
		r[name] = v - before[name]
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

// sumCounters adds up the counters of a process's endpoints.
func (m *meter) sumCounters() metrics {
	sum := metrics{}
	for _, read := range m.counters {
		for name, v := range read() {
			if strings.HasPrefix(name, limitedBy) {
				v /= float64(len(m.counters))
			}
			sum[name] += v
		}
	}
	return sum
}

// watch has the process report an endpoint's counters, and greet with its port.
func (p *process) watch(ep *rxd.Endpoint) {
	p.greetWith(ep.LocalAddr().Port())
	p.counters = append(p.counters, func() metrics {
		s := ep.Stats()
		c := linkCounters(s.Link)
		c[packetsSent], c[resends], c[needlessOf] = float64(s.PacketsSent), float64(s.Retransmits), float64(s.NeedlessRetransmits)
		c["probes"], c["congestion_events"] = float64(s.Probes), float64(s.CongestionEvents)
		c[limitedBy+"window"], c[limitedBy+"credit"] = s.Limited.Window.Seconds(), s.Limited.Credit.Seconds()
		c[limitedBy+"receiver"], c[limitedBy+"socket"] = s.Limited.Receiver.Seconds(), s.Limited.Socket.Seconds()
		for reason, n := range s.Drops {
			c[droppedAs+reason] = float64(n)
		}
		return c
	})
}

func linkCounters(s udpx.LinkStats) metrics {
	c := metrics{
		"link_tx_packets": float64(s.TxPackets), "link_tx_calls": float64(s.TxCalls),
		"link_rx_packets": float64(s.RxPackets), "link_rx_calls": float64(s.RxCalls),
		droppedAs + "in_link": float64(s.RxDropped),
	}
	for name, v := range s.Extra {
		c["link_"+name] = float64(v)
	}
	return c
}
