package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func TestTargetsNameContenders(t *testing.T) {
	seen := make(map[string]bool)
	for _, c := range allCases() {
		if seen[c.name] || c.name == c.group {
			t.Errorf("the name %s is used twice", c.name)
		}
		seen[c.name] = true
		names := map[string]bool{"": true}
		for _, k := range c.contenders {
			if names[k.name] {
				t.Errorf("%s has two contenders named %s", c.name, k.name)
			}
			names[k.name] = true
		}
		for _, target := range c.targets {
			if !names[target.who] || !names[target.against] {
				t.Errorf("%s: %q names a contender that is not there", c.name, target.describe(c.metric))
			}
		}
	}
}

func TestVerdicts(t *testing.T) {
	c := caseResult{Metric: p50, Contenders: []contenderResult{
		{Name: "a", Metric: p50, Rounds: []metrics{{p50: 90}, {p50: 10}, {p50: 12}}},
		{Name: "b", Metric: mean, Rounds: []metrics{{mean: 20}, {mean: 20}, {mean: 30}}},
		{Name: "stalls", Metric: gbps, Rounds: []metrics{{gbps: 9}, {}, {}}},
		{Name: "fails", Metric: p50, Rounds: []metrics{{p50: 1}}, Error: "in its second round"},
	}}
	c.judge([]target{
		atMost("a", 0.5).times("b"), atLeast("a", 0.6).times("b"), atMost("a", 11), atLeast("stalls", 1),
		atMost("fails", 5), atMost("a", 5).times("absent"), atMost("a", 5).in(allocs),
	})
	var got []string
	for _, v := range c.Targets {
		got = append(got, v.measured()+" "+v.Outcome)
	}
	want := []string{"0.5x met", "0.5x MISSED", "12 MISSED", "0 MISSED", "- not measured", "- not measured", "- not measured"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestCombine(t *testing.T) {
	got := combine(map[role][]metrics{
		clientRole:      {{"seconds": 2, gbps: 9, allocs: 0, packetsSent: 200, resends: 10}},
		serverRole:      {{"seconds": 2, gbps: 1, allocs: 3, packetsSent: 50}},
		otherServerRole: {{gbps: 4}},
	})
	maps.DeleteFunc(got, func(name string, _ float64) bool {
		return strings.HasPrefix(name, "client_") || strings.HasPrefix(name, "server_")
	})
	want := metrics{gbps: 1, otherGbps: 4, imbalance: 4, overOther: 0.25, allocs: 3, resent: 5}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestMerge(t *testing.T) {
	got := merge([]metrics{{opsPerSecond: 1, p50: 10, "seconds": 2}, {opsPerSecond: 2, p50: 90, "seconds": 2}, {p50: 20, "seconds": 2}})
	if want := (metrics{opsPerSecond: 3, p50: 20, "seconds": 2}); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// TestContenders checks that each transport gets work done, at whatever speed.
func TestContenders(t *testing.T) {
	testnet.NeedNamespaces(t)
	for _, c := range allCases() {
		if !slices.Contains([]string{"ping-poll", "ping", "rate", "grpc", "http-large", "call", "fetch-8-sealed", "all-to-all", "rpc-64", "allreduce"}, c.name) {
			continue
		}
		for _, k := range c.contenders {
			t.Run(c.name+"/"+k.name, func(t *testing.T) {
				opts, c := options{rounds: 1}, c
				c.contenders = []contender{k}
				// On a loaded machine a short run may end before its work begins.
				for opts.duration = 30 * time.Millisecond; ; opts.duration *= 4 {
					r := runCase(c, opts).Contenders[0]
					switch {
					case r.Skipped != "":
						testnet.Skip(t, "%s", r.Skipped)
					case r.Median[r.Metric] > 0:
						return
					case opts.duration > time.Second:
						t.Fatalf("no result: %+v", r)
					}
				}
			})
		}
	}
}

func TestOutputs(t *testing.T) {
	testnet.NeedNamespaces(t)
	t.Chdir(t.TempDir())
	var live bytes.Buffer
	if err := run(strings.Fields("-run ping -only rxd|tcp -rounds 1 -duration 400ms -json r.json -cpuprofile prof"), &live); err != nil {
		t.Fatal(err, "\n", &live)
	}
	var saved results
	text, err := os.ReadFile("r.json")
	if err := errors.Join(err, json.Unmarshal(text, &saved)); err != nil {
		t.Fatal(err)
	}
	var replayed bytes.Buffer
	printCase(&replayed, saved.Cases[0])
	if !strings.Contains(replayed.String(), "rxd at most 0.6x tcp") || !strings.HasSuffix(live.String(), replayed.String()) {
		t.Errorf("the run printed\n%s\nand its saved results\n%s", &live, &replayed)
	}
	if profiles, _ := filepath.Glob("prof/ping.rxd.1.*.pprof"); len(profiles) != 2 {
		t.Errorf("profiles: %q, want the client's and the server's", profiles)
	}
	if table := replayed.Bytes(); !regexp.MustCompile(`### ping: (.*\n){4}\| rxd +\| [\d.]+ µs, p50 .*\n\| tcp +\| [\d.]+ µs, p50 +\| [\d.]+x +\|`).Match(table) {
		t.Errorf("no rows for rxd and tcp in\n%s", table)
	}
}

func TestBadArguments(t *testing.T) {
	for args, want := range map[string]string{
		"-run nothing": "match nothing",
		"-rounds 0":    "must be positive",
		"go.mod":       "unexpected argument",
	} {
		if err := run(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
