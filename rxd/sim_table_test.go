package rxd_test

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"net/netip"
	"os"
	"regexp"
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

var (
	rewriteTable = flag.Bool("w", false, "rewrite "+tableFile)
	onlyRows     = flag.String("rows", "", "only print the rows of "+tableFile+" that match this expression")
)

const (
	tableFile    = "testdata/congestion.txt"
	tableHeading = `# What congestion control achieves in the simulator. To rewrite it: go test ./rxd -run TestSimTable -w
# Mbit/s is the goodput of all flows, and least% the slowest flow's part of an equal share.
# dropped and marked are the bottleneck's counts; resent, needless and cuts are the senders'.
# Where a case has a history, such as a route that changes, the figures are for the time after it.
`
	tableColumns = "%-22s %8v %7v %8v %7v %7v %9v %6v\n"
)

// A tableCase is some flows that send in bulk through one bottleneck to one receiver.
type tableCase struct {
	name      string
	rtt       time.Duration
	faults    sim.Faults // of the way to the receiver
	backLoss  float64    // on the way back
	backLimit sim.Limit
	limit     sim.Limit
	wire      rxd.Wire
	paths     int           // of the first flow
	depth     int           // messages that each flow keeps posted; default 48
	flows     int           // default 1
	stagger   time.Duration // from the start of one flow to that of the next
	duration  time.Duration // of the measurement, which begins once all flows have
	disturb   func(n *simNet, bottleneck *sim.Bottleneck, receiver *simNode)
	first     func(*tableRun) // runs once the first flow has an endpoint, and before it sends in bulk
	before    func(*tableRun) // runs between the start of the flows and the measurement
	atLeast   float64         // Mbit/s; the table cannot be rewritten with less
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
	cases = append(cases,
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
		tableCase{name: "stripes/100us", rtt: 100 * us, limit: gigabit, flows: 2, paths: 4, duration: 400 * ms},
		tableCase{name: "stripes/10ms", rtt: 10 * ms, limit: slow, flows: 2, paths: 8, duration: 8 * time.Second},
		tableCase{name: "surges/100us", rtt: 100 * us, limit: gigabit, duration: 300 * ms, disturb: sendBursts(160_000, 15*ms)},
	)
	return append(cases, recoveryCases()...)
}

// sendBursts has another host dump so many bytes into the bottleneck at each interval.
// The queue drains in between, as it does behind a bursty loss-based flow.
func sendBursts(bytes int, interval time.Duration) func(*simNet, *sim.Bottleneck, *simNode) {
	return func(n *simNet, bottleneck *sim.Bottleneck, receiver *simNode) {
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
			for range bytes / size {
				link.Reserve(&route, size)
				link.Commit(udpx.Train{Len: size})
			}
			link.Flush(func(f udpx.Failure) { n.t.Error(f.Err) })
			n.After(interval, burst)
		}
		n.After(interval, burst)
	}
}

const tableMessage = 32 << 10

// A tableRun is a tableCase under way.
type tableRun struct {
	*simNet
	bottleneck *sim.Bottleneck
	receiver   *simNode
	receive    rxd.Op
	senders    []*simNode
	completed  []int // by sender
}

// way and back return the faults of a sender's two directions.
func (r *tableRun) way(sender int) *sim.Faults {
	return r.Path(r.senders[sender].host.Addr(), r.receiver.host.Addr())
}

func (r *tableRun) back(sender int) *sim.Faults {
	return r.Path(r.receiver.host.Addr(), r.senders[sender].host.Addr())
}

func (r *tableRun) openNode(cfg rxd.Config) *simNode {
	host := r.NewHost()
	cfg.Addr = netip.AddrPortFrom(host.Addr(), 7000).String()
	return r.openOn(host, cfg)
}

// run keeps the flows busy for a while.
func (r *tableRun) run(d time.Duration) { r.RunUntil(r.refill, d) }

// refill replaces the operations that have completed.
func (r *tableRun) refill() (stop bool) {
	for range r.receiver.poll() {
		r.receiver.post(r.receive)
	}
	for i, s := range r.senders {
		for _, entry := range s.poll() {
			if entry.Err != nil {
				r.t.Fatal(entry.Err)
			}
			r.completed[i]++
			s.send(r.receiver, simBytes()[:tableMessage])
		}
	}
	return false
}

// tableCounts are a row's counts, in the order of its columns.
type tableCounts [5]uint64

func (r *tableRun) counts() tableCounts {
	var resent, needless, cuts uint64
	for _, s := range r.senders {
		stats := s.Stats()
		resent += stats.Retransmits
		needless += stats.NeedlessRetransmits
		cuts += stats.CongestionEvents
	}
	return tableCounts{uint64(r.Stats.Congested), uint64(r.Stats.Marked), resent, needless, cuts}
}

// addFlow starts another sender.
func (c tableCase) addFlow(r *tableRun) {
	cfg := rxd.Config{Wire: c.wire}
	if len(r.senders) == 0 {
		cfg.Paths = c.paths
	}
	i, s := len(r.senders), r.openNode(cfg)
	r.senders, r.completed = append(r.senders, s), append(r.completed, 0)
	*r.way(i) = c.faults
	r.way(i).Delay, r.way(i).Shared = c.rtt/2, r.bottleneck
	r.back(i).Loss, r.back(i).Limit = c.backLoss, c.backLimit
	if i == 0 && c.first != nil {
		c.first(r)
	}
	for range cmp.Or(c.depth, 48) {
		s.send(r.receiver, simBytes()[:tableMessage])
	}
}

// run returns the case's row of the table.
func (c tableCase) run(t *testing.T) string {
	r := &tableRun{simNet: newSimNet(t), bottleneck: &sim.Bottleneck{Limit: c.limit}}
	r.Faults.Delay = c.rtt / 2
	r.receiver, r.receive = r.openNode(rxd.Config{Wire: c.wire}), rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, tableMessage)}
	defer r.receiver.Close()
	for range 256 {
		r.receiver.post(r.receive)
	}
	if c.disturb != nil {
		c.disturb(r.simNet, r.bottleneck, r.receiver)
	}
	for i := range max(1, c.flows) {
		if i > 0 && c.stagger > 0 {
			r.run(c.stagger)
		}
		c.addFlow(r)
		defer r.senders[i].Close()
	}
	var history tableCounts
	if c.before != nil {
		c.before(r)
		history = r.counts()
	}
	clear(r.completed)
	r.run(c.duration)

	var total int
	for _, n := range r.completed {
		total += n
	}
	goodput := float64(total) * tableMessage * 8 / 1e6 / c.duration.Seconds()
	if goodput < c.atLeast {
		t.Errorf("%s: %.1f Mbit/s, want at least %v; the path is %+v", c.name, goodput, c.atLeast, r.senders[0].path(r.receiver))
	}
	row := []any{c.name, fmt.Sprintf("%.1f", goodput), 100 * slices.Min(r.completed) * len(r.senders) / max(total, 1)}
	for i, n := range r.counts() {
		row = append(row, n-history[i])
	}
	return fmt.Sprintf(tableColumns, row...)
}

// TestSimTable shows any change to congestion control or loss recovery as a diff.
func TestSimTable(t *testing.T) {
	if buildSetting("-race") == "true" {
		t.Skip("the simulator has one goroutine, so the race detector would only slow it down")
	}
	table := tableHeading + fmt.Sprintf(tableColumns, "case", "Mbit/s", "least%", "dropped", "marked", "resent", "needless", "cuts")
	wanted := regexp.MustCompile(*onlyRows)
	for _, c := range tableCases() {
		if wanted.MatchString(c.name) {
			table += c.run(t)
		}
	}
	if *onlyRows != "" {
		fmt.Print(table)
		return
	}
	if *rewriteTable && !t.Failed() {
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
