package rxd_test

import (
	"flag"
	"fmt"
	"math"
	"net/netip"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

var rewriteTable = flag.Bool("w", false, "rewrite "+tableFile)

const (
	tableFile    = "testdata/congestion.txt"
	tableHeading = `# What the native protocol achieves in the simulator. To rewrite it: go test ./rxd -run TestSimTable -w
# Mbit/s is the goodput of all flows, and least% the slowest flow's part of an equal share.
# dropped and marked are the bottleneck's counts; resent, needless and cuts are the senders'.
`
	tableColumns = "%-22s %8v %7v %8v %7v %7v %9v %6v\n"
)

// A tableCase is some flows that send in bulk through one bottleneck to one receiver.
type tableCase struct {
	name     string
	rtt      time.Duration
	faults   sim.Faults // of the way to the receiver
	limit    sim.Limit
	flows    int           // default 1
	stagger  time.Duration // from the start of one flow to that of the next
	duration time.Duration // of the measurement, which begins once all flows have
	disturb  func(n *simNet, bottleneck *sim.Bottleneck, receiver *simNode)
}

func tableCases() (cases []tableCase) {
	const us, ms = time.Microsecond, time.Millisecond
	gigabit, slow := sim.Limit{Rate: 1e9, Queue: 256 << 10}, sim.Limit{Rate: 1e8, Queue: 256 << 10}
	for _, path := range []tableCase{
		{name: "100us", rtt: 100 * us, limit: gigabit, duration: 100 * ms},
		{name: "1ms", rtt: ms, limit: gigabit, duration: 100 * ms},
		{name: "10ms", rtt: 10 * ms, limit: slow, duration: time.Second},
		{name: "50ms", rtt: 50 * ms, limit: slow, duration: 2 * time.Second},
	} {
		for _, percent := range []float64{0, 0.1, 1, 5} {
			c := path
			c.name, c.faults.Loss = fmt.Sprintf("%s/loss-%v%%", path.name, percent), percent/100
			cases = append(cases, c)
		}
	}
	late := sim.Faults{Reorder: 0.002, ReorderDelay: 4 * ms}
	return append(cases,
		tableCase{name: "reorder/10ms", rtt: 10 * ms, faults: late, limit: slow, duration: time.Second},
		tableCase{name: "shallow/100us", rtt: 100 * us, limit: sim.Limit{Rate: 1e9, Queue: 24 << 10}, duration: 100 * ms},
		tableCase{name: "shallow/20ms", rtt: 20 * ms, limit: sim.Limit{Rate: 1e8, Queue: 48 << 10}, duration: time.Second},
		tableCase{name: "ecn/100us", rtt: 100 * us, limit: sim.Limit{Rate: 1e9, Queue: 256 << 10, MarkAbove: 20 << 10}, duration: 100 * ms},
		tableCase{name: "ecn/10ms", rtt: 10 * ms, limit: sim.Limit{Rate: 1e8, Queue: 256 << 10, MarkAbove: 30 << 10}, duration: time.Second},
		tableCase{name: "policer/100us", rtt: 100 * us, limit: sim.Limit{Rate: 2e8, Queue: 64 << 10, Police: true}, duration: 400 * ms},
		tableCase{name: "incast/8", rtt: 100 * us, limit: gigabit, flows: 8, duration: 200 * ms},
		tableCase{name: "incast/64", rtt: 100 * us, limit: gigabit, flows: 64, duration: 400 * ms},
		tableCase{name: "two-flows/100us", rtt: 100 * us, limit: gigabit, flows: 2, stagger: 20 * ms, duration: 200 * ms},
		tableCase{name: "two-flows/10ms", rtt: 10 * ms, limit: slow, flows: 2, stagger: 300 * ms, duration: 2 * time.Second},
		tableCase{name: "surges/100us", rtt: 100 * us, limit: gigabit, duration: 300 * ms, disturb: sendBursts},
	)
}

// sendBursts has another host dump 160 KB into the bottleneck every 15 ms. The
// queue drains in between, as it does behind a bursty loss-based flow.
func sendBursts(n *simNet, bottleneck *sim.Bottleneck, receiver *simNode) {
	host := n.NewHost()
	n.Path(host.Addr(), receiver.host.Addr()).Shared = bottleneck
	link, err := host.Open(udpx.LinkConfig{})
	if err != nil {
		n.t.Fatal(err)
	}
	const discardPort, size = 9, 1400
	route := udpx.Route{Peer: netip.AddrPortFrom(receiver.host.Addr(), discardPort)}
	var burst func()
	burst = func() {
		for range 160_000 / size {
			link.Reserve(&route, size)
			link.Commit(udpx.Train{Len: size})
		}
		link.Flush(func(f udpx.Failure) { n.t.Error(f.Err) })
		n.After(15*time.Millisecond, burst)
	}
	n.After(15*time.Millisecond, burst)
}

// run returns the case's row of the table.
func (c tableCase) run(t *testing.T) string {
	const message, depth = 32 << 10, 48
	n := newSimNet(t)
	n.Faults.Delay = c.rtt / 2
	bottleneck := &sim.Bottleneck{Limit: c.limit}
	receiver := n.open(rxd.Config{})
	defer receiver.Close()
	receive := rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, message)}
	for range 256 {
		receiver.post(receive)
	}
	if c.disturb != nil {
		c.disturb(n, bottleneck, receiver)
	}

	var senders []*simNode
	var completed []int // by sender
	refill := func() bool {
		for range receiver.poll() {
			receiver.post(receive)
		}
		for i, s := range senders {
			for _, entry := range s.poll() {
				if entry.Err != nil {
					t.Fatalf("%s: %v", c.name, entry.Err)
				}
				completed[i]++
				s.send(receiver, simBytes()[:message])
			}
		}
		return false
	}
	for i := range max(1, c.flows) {
		if i > 0 && c.stagger > 0 {
			n.RunUntil(refill, c.stagger)
		}
		s := n.open(rxd.Config{})
		defer s.Close()
		way := n.Path(s.host.Addr(), receiver.host.Addr())
		*way = c.faults
		way.Delay, way.Shared = c.rtt/2, bottleneck
		for range depth {
			s.send(receiver, simBytes()[:message])
		}
		senders, completed = append(senders, s), append(completed, 0)
	}
	clear(completed)
	n.RunUntil(refill, c.duration)

	var total int
	var resent, needless, cuts uint64
	for i, s := range senders {
		stats := s.Stats()
		total += completed[i]
		resent += stats.Retransmits
		needless += stats.NeedlessRetransmits
		cuts += stats.CongestionEvents
	}
	goodput := fmt.Sprintf("%.1f", float64(total)*message*8/1e6/c.duration.Seconds())
	least := 100 * slices.Min(completed) * len(senders) / max(total, 1)
	return fmt.Sprintf(tableColumns, c.name, goodput, least, n.Stats.Congested, n.Stats.Marked, resent, needless, cuts)
}

// TestSimTable shows any change to congestion control or loss recovery as a diff.
func TestSimTable(t *testing.T) {
	if buildSetting("-race") == "true" {
		t.Skip("the simulator has one goroutine, so the race detector would only slow it down")
	}
	table := tableHeading + fmt.Sprintf(tableColumns, "case", "Mbit/s", "least%", "dropped", "marked", "resent", "needless", "cuts")
	for _, c := range tableCases() {
		table += c.run(t)
	}
	if *rewriteTable {
		if err := os.WriteFile(tableFile, []byte(table), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	stored, err := os.ReadFile(tableFile)
	if err != nil {
		t.Fatal(err)
	}
	got, want := strings.Split(table, "\n"), strings.Split(strings.ReplaceAll(string(stored), "\r\n", "\n"), "\n")
	if len(got) != len(want) {
		t.Fatalf("the table has %d lines and %s has %d; -w rewrites it", len(got), tableFile, len(want))
	}
	for i := range got {
		if got[i] != want[i] && (tableIsExact() || !similarGoodput(got[i], want[i])) {
			t.Errorf("a row has changed; if that is intended, -w rewrites %s\n got %s\nwant %s", tableFile, got[i], want[i])
		}
	}
}

// tableIsExact reports whether this build rounds as the one that wrote the
// table did. Others fuse multiplications with additions, and a last bit that
// differs can change which packet is lost.
func tableIsExact() bool {
	return runtime.GOARCH == "amd64" && buildSetting("GOAMD64") < "v3"
}

func buildSetting(key string) string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, s := range info.Settings {
			if s.Key == key {
				return s.Value
			}
		}
	}
	return ""
}

// similarGoodput reports whether two rows' goodputs are within a factor of two.
func similarGoodput(a, b string) bool {
	goodput := func(row string) (mbits float64) {
		var name string
		if _, err := fmt.Sscan(row, &name, &mbits); err != nil {
			return math.NaN()
		}
		return mbits
	}
	return math.Abs(math.Log2(goodput(a)/goodput(b))) <= 1
}
