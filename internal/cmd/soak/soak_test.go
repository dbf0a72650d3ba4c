package main

import (
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// The sizes still pass the eager limit, and keep a loaded machine from taking long.
func TestEveryFaultOnce(t *testing.T) { soak(t, options{seed: 1, Largest: 100_000}, t.Logf) }

func TestLedger(t *testing.T) {
	message := func(batch uint64, index uint8, earlier outcome) header {
		return header{Life: 1, Batch: batch, Index: index, Earlier: earlier}
	}
	start := []header{message(4, 7, outcome{3, 0xff, 0}), message(5, 0, outcome{4, 0xff, 0}), message(5, 2, outcome{4, 0xff, 0})}
	for _, c := range []struct {
		next header
		want string
	}{
		{message(7, 0, outcome{5, 0b001, 0b010}), ""},
		{header{Life: 2, Batch: 1}, ""},
		{start[2], "twice"},
		{message(5, 1, outcome{4, 0xff, 0}), "after"},
		{message(6, 0, outcome{5, 0b111, 0}), "never came"},
		{message(7, 0, outcome{6, 0b001, 0}), "never came"},
		{message(6, 0, outcome{5, 0b001, 0b100}), "ErrNotSent"},
	} {
		l := ledger{ordered: true}
		for _, h := range start {
			if err := l.record(h); err != nil {
				t.Fatal(err)
			}
		}
		if err := l.record(c.next); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v, want %q", c.next, err, c.want)
		}
	}
}

func TestFlat(t *testing.T) {
	for _, c := range []struct {
		name string
		at   func(i int) report
		flat bool
	}{
		{"warming up", func(i int) report { return report{Heap: min(i, 20) << 20} }, true},
		{"spikes", func(i int) report { return report{Heap: i % 7 / 6 * i << 20} }, true},
		{"a heap that grows", func(i int) report { return report{Heap: i << 17} }, false},
		{"a leak of goroutines", func(i int) report { return report{Goroutines: i / 4} }, false},
		{"a leak of descriptors", func(i int) report { return report{Descriptors: i / 60} }, false},
		{"a leak of sessions", func(i int) report { return report{Peers: i / 10} }, false},
	} {
		var history []report
		for i := range 100 {
			history = append(history, c.at(i))
		}
		if err := flat(history); (err == nil) != c.flat {
			t.Errorf("%s: %v", c.name, err)
		}
	}
}
