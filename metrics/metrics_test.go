package metrics_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/metrics"
	"github.com/udpfab/udpfab/rxd"
)

func TestCollectorSumsItsEndpoints(t *testing.T) {
	a, b := rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0"}), rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0"})
	ctx := rxdtest.Context(t)
	rxdtest.Must(t, a.Send(ctx, rxdtest.Handle(t, a, b), []byte("long")))
	rxdtest.Must(t, b.Send(ctx, rxdtest.Handle(t, b, a), nil))
	if _, _, err := b.Recv(ctx, nil); !errors.Is(err, rxd.ErrTruncated) {
		t.Fatal(err)
	}
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(metrics.NewCollector(a, b))
	families, err := registry.Gather()
	rxdtest.Must(t, err)
	manual, err := os.ReadFile("../docs/operating.md")
	rxdtest.Must(t, err)
	got := make(map[string]float64)
	for _, f := range families {
		if !strings.Contains(string(manual), "`"+f.GetName()+"`") {
			t.Errorf("docs/operating.md does not list %s", f.GetName())
		}
		for _, m := range f.GetMetric() {
			name := f.GetName()
			for _, label := range m.GetLabel() {
				name += " " + label.GetValue()
			}
			got[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	for name, want := range map[string]float64{
		"udpfab_operations_total send": 2, "udpfab_operations_total receive": 1, "udpfab_errors_total truncated": 1,
		"udpfab_sessions": 2, "udpfab_waiting_message_bytes": 256,
	} {
		if got[name] != want {
			t.Errorf("%s is %v, want %v", name, got[name], want)
		}
	}
}
