package metrics_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/metrics"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

// scrape returns each series under its name and its labels' values, and the count of a histogram.
func scrape(t *testing.T, c prometheus.Collector) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	families, err := registry.Gather()
	rxdtest.Must(t, err)
	got := make(map[string]float64)
	for _, f := range families {
		for _, m := range f.GetMetric() {
			name := strings.TrimPrefix(f.GetName(), "udpfab_")
			for _, label := range m.GetLabel() {
				name += " " + label.GetValue()
			}
			got[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
	}
	return got
}

func TestProcessHasTheConnectionsOfListenAndDial(t *testing.T) {
	process, ctx := metrics.NewProcessCollector(), rxdtest.Context(t)
	before := scrape(t, process)
	l, err := stream.Listen("127.0.0.1:0")
	rxdtest.Must(t, err)
	client, err := stream.Dial(ctx, l.Addr().String())
	rxdtest.Must(t, err)
	server, err := l.Accept()
	rxdtest.Must(t, err)
	go func() {
		_, _ = client.Write(make([]byte, 1<<20))
		client.Close()
	}()
	rxdtest.Eventually(t, "the writer waits", func() bool {
		got := scrape(t, process)
		return got["waiting_for_reader"] == 1 && got["open_connections"] == 2
	})
	waited := func() float64 { return scrape(t, process)["limited_seconds_total reader"] }
	early := waited()
	rxdtest.Eventually(t, "the wait is counted while it lasts", func() bool { return waited() > early+0.01 })
	_, err = io.Copy(io.Discard, server)
	rxdtest.Must(t, errors.Join(err, server.Close(), stream.Shutdown(ctx)))

	got := scrape(t, process)
	if final := got["limited_seconds_total reader"]; final < early+0.01 || waited() != final {
		t.Errorf("the wait for the reader was %v s at its end, and is %v s now", final, waited())
	}
	grew := func(name string) float64 { return got[name] - before[name] }
	if grew("connections_total client") != 1 || grew("connections_total server") != 1 || grew("bytes_total received") < 1<<20 ||
		grew("round_trip_seconds") == 0 || got["open_connections"]+got["waiting_for_reader"]+got["sessions"] != 0 {
		t.Errorf("after the endpoints have closed: %v", got)
	}
}

func TestARefusedDialIsCounted(t *testing.T) {
	deaf, err := stream.Open(rxd.Config{Addr: "127.0.0.1:0"})
	rxdtest.Must(t, err)
	defer deaf.Close()
	if _, err := deaf.Dial(rxdtest.Context(t), deaf.Endpoint().LocalAddr().String()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("the dial gave %v", err)
	}
	if got := scrape(t, metrics.NewCollector(deaf.Endpoint()))["failed_dials_total"]; got != 1 {
		t.Errorf("%v dials have failed, want 1", got)
	}
}

func TestTotalsNeverFallWhileEndpointsClose(t *testing.T) {
	var wg sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer wg.Wait()
	defer stop()
	wg.Go(func() {
		for last := uint64(0); ctx.Err() == nil; {
			sent := rxd.ProcessStats().PacketsSent
			if sent < last {
				t.Errorf("the packets fell from %d to %d", last, sent)
			}
			last = sent
		}
	})
	before := rxd.ProcessStats().Operations.Sends
	for range 30 {
		a, b := rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0"}), rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0"})
		rxdtest.Must(t, errors.Join(a.Send(ctx, rxdtest.Handle(t, a, b), nil), a.Close(), b.Close()))
	}
	if s := rxd.ProcessStats(); s.Operations.Sends != before+30 || s.Unexpected != 0 {
		t.Errorf("got %+v", s)
	}
}

func TestLimitedSecondsMoveDuringAStall(t *testing.T) {
	a, b := rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0"}), rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0", MaxUnexpected: 1 << 20})
	to := rxdtest.Handle(t, a, b)
	for range 2000 {
		_, err := a.Post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: make([]byte, 4096)})
		rxdtest.Must(t, err)
	}
	limited := func() float64 { return scrape(t, metrics.NewCollector(a))["limited_seconds_total credit"] }
	rxdtest.Eventually(t, "the counter moves", func() bool { return limited() > 0.3 })
	a.Close()
	if first, second := limited(), limited(); first != second || first < 0.3 {
		t.Errorf("after the stall it has %v, and then %v", first, second)
	}
}

func TestEveryDropHasASeriesFromZero(t *testing.T) {
	got, reasons := scrape(t, metrics.NewProcessCollector()), 0
	for _, path := range []string{"rxd/internal/channel/stats.go", "rxd/internal/native/recv.go", "rxd/internal/native/hello_tls.go",
		"rxd/internal/libfabric/channel.go", "internal/tlsauth/failure.go"} {
		source, err := os.ReadFile("../" + path)
		rxdtest.Must(t, err)
		for _, m := range regexp.MustCompile(`(?:[dD]rop\w*| Kind) += "(\w+)"`).FindAllSubmatch(source, -1) {
			reasons++
			if _, ok := got["drops_total "+string(m[1])]; !ok {
				t.Errorf("%s has no series", m[1])
			}
		}
	}
	if reasons < 28 {
		t.Errorf("found only %d reasons", reasons)
	}
}

func TestCallsByMethod(t *testing.T) {
	node := func() *rpc.Node {
		n, err := rpc.Open(rxd.Config{Addr: "127.0.0.1:0"})
		rxdtest.Must(t, err)
		t.Cleanup(func() { n.Close() })
		return n
	}
	client, server, ctx := node(), node(), rxdtest.Context(t)
	both, to := metrics.NewCollector(client.Endpoint(), server.Endpoint()), rxdtest.Handle(t, client.Endpoint(), server.Endpoint())
	cancellable, cancel := context.WithCancel(ctx)
	defer cancel()
	server.Handle("Get", func(ctx context.Context, r *rpc.Request) ([]byte, error) {
		switch string(r.Body) {
		case "fail":
			return nil, io.EOF
		case "cancel":
			cancel()
			<-ctx.Done()
		}
		return nil, nil
	})
	server.HandleOthers(func(context.Context, *rpc.ServerStream) error { return io.EOF })
	if _, ok := scrape(t, both)["calls_total Get failed server"]; !ok {
		t.Error("a method has no series before its first call")
	}
	for _, body := range []string{"", "", "fail", "cancel"} {
		_, _ = client.Call(cancellable, to, "Get", []byte(body), nil)
	}
	const strangers = 2 * observe.MaxMethods
	for i := range strangers {
		_, _ = client.Call(ctx, to, fmt.Sprint(i, "\xff"[:i%8/7]), nil, nil)
	}
	got := scrape(t, both)
	for name, want := range map[string]float64{
		"calls_total Get ok client": 2, "calls_total Get failed client": 1, "calls_total Get canceled client": 1, "call_seconds Get client": 4,
		"calls_total Get ok server": 2, "calls_total Get failed server": 1, "calls_total Get canceled server": 1, "call_seconds Get server": 4,
		"calls_total (other) failed server": strangers, "calls_total (other) failed client": strangers - observe.MaxMethods + 1, "running_calls": 0,
	} {
		if got[name] != want {
			t.Errorf("%s is %v, want %v", name, got[name], want)
		}
	}
}
