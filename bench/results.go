package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// metrics are the figures of one run, by name.
type metrics map[string]float64

// The names that cases and targets refer to. JSON has these and more.
const (
	p50          = "p50_us"
	p99          = "p99_us"
	mean         = "mean_us"
	trips        = "round_trips"
	opsPerSecond = "ops_per_second"
	nsPerOp      = "ns_per_op"
	gbps         = "gbit_per_second"
	otherGbps    = "other_gbit_per_second" // of the competing traffic
	imbalance    = "imbalance"             // the faster of two flows over the slower
	overOther    = "over_other"            // our flow over the competing one
	jain         = "jain_index"
	stall        = "longest_stall_ms"
	allocs       = "allocs_per_op"
	cpuPercent   = "cpu_percent"   // of one core
	cpuPerOp     = "cpu_us_per_op" // of clients and server together
	cpuPerGB     = "cpu_seconds_per_gigabyte"
	packetsSent  = "packets_sent"
	resends      = "resends"
	packetsPerOp = "packets_per_op"
	resent       = "resent_percent"
	peers        = "peers"
	peerBytes    = "bytes_per_peer"
)

var labels = map[string]string{
	p50: "µs, p50", p99: "µs, p99", mean: "µs, mean", opsPerSecond: "per second", nsPerOp: "ns each",
	gbps: "Gbit/s", imbalance: "faster flow over slower", overOther: "times the other flow", jain: "Jain's index", stall: "ms, longest stall",
	allocs: "allocations an operation", resent: "% resent", peers: "peers held", peerBytes: "bytes a peer",
	cpuPerOp: "CPU for each call",
}

// merge makes one set of figures from those of several processes in one role.
// Rates and counts add up. Of the rest the median counts.
func merge(processes []metrics) metrics {
	merged := metrics{}
	for _, m := range processes {
		for name, v := range m {
			if slices.Contains([]string{"seconds", p50, p99, mean, nsPerOp, allocs, stall, jain}, name) {
				merged[name] = median(valuesOf(name, processes))
			} else {
				merged[name] += v
			}
		}
	}
	return merged
}

// combine makes one run's figures from those of its processes.
func combine(reports map[role][]metrics) metrics {
	m := metrics{}
	for _, role := range []role{clientRole, serverRole} {
		r := merge(reports[role])
		for name, v := range r {
			m[string(role)+"_"+name] = v
		}
		// Round trips are timed at the client. Traffic is counted at the server, unless that takes no part.
		for _, name := range []string{p50, p99, mean, trips, opsPerSecond, nsPerOp, gbps, jain, stall, peers, peerBytes} {
			if v, ok := r[name]; ok {
				m[name] = v
			}
		}
		// Of these, the worse side counts.
		if v, ok := r[allocs]; ok {
			m[allocs] = max(m[allocs], v)
		}
		if sent := r[packetsSent]; sent > 0 {
			m[resent] = max(m[resent], 100*r[resends]/sent)
		}
	}
	cores := (m["client_"+cpuPercent] + m["server_"+cpuPercent]) / 100
	if rate := m[opsPerSecond]; rate > 0 {
		m[cpuPerOp] = 1e6 * cores / rate
		if packets := m["client_"+packetsSent] + m["server_"+packetsSent]; packets > 0 {
			m[packetsPerOp] = packets / m["client_seconds"] / rate
		}
	}
	if m[gbps] > 0 && cores > 0 {
		m[cpuPerGB] = cores / (m[gbps] / 8)
	}
	if other, ok := reports[otherServerRole]; ok {
		m[otherGbps] = cmp.Or(merge(other)[gbps], merge(reports[otherClientRole])[gbps]) // A download is counted at the client.
		if a, b := m[gbps], m[otherGbps]; a > 0 {
			m[overOther] = a / max(b, 1e-6)
			m[imbalance] = max(a, b) / max(min(a, b), 1e-6) // finite even if one starves
		}
	}
	return m
}

// results are what -json writes.
type results struct {
	Machine string       `json:"machine"`
	Cases   []caseResult `json:"cases"`
}

type caseResult struct {
	Group      string            `json:"group"`
	Name       string            `json:"name"`
	Title      string            `json:"title"`
	Metric     string            `json:"metric"`
	Contenders []contenderResult `json:"contenders"`
	Targets    []verdict         `json:"targets"`
}

type contenderResult struct {
	Name    string    `json:"name"`
	Ours    bool      `json:"ours"`
	Metric  string    `json:"metric"`
	Median  metrics   `json:"median,omitempty"`
	Rounds  []metrics `json:"rounds,omitempty"`
	Skipped string    `json:"skipped,omitempty"`
	Error   string    `json:"error,omitempty"`
}

// valuesOf returns one metric of each run. A run in which
// nothing was completed has a rate of zero, and no latency.
func valuesOf(name string, runs []metrics) (values []float64) {
	for _, m := range runs {
		if v, ok := m[name]; ok || name == gbps || name == opsPerSecond {
			values = append(values, v)
		}
	}
	return values
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (res *results) failures() error {
	var errs []error
	for _, c := range res.Cases {
		for _, r := range c.Contenders {
			if r.Error != "" {
				errs = append(errs, fmt.Errorf("%s: %s failed", c.Name, r.Name))
			}
		}
	}
	return errors.Join(errs...)
}

// A target bounds one contender's median, or its ratio to another.
type target struct {
	who, against string // against is empty for a bound on the figure itself
	metric       string // empty: the one that each is ranked by
	atLeast      bool
	bound        float64
	goal         bool // what we aim for, beyond what we require
}

func atMost(who string, bound float64) target  { return target{who: who, bound: bound} }
func atLeast(who string, bound float64) target { return target{who: who, bound: bound, atLeast: true} }

func (t target) times(other string) target { t.against = other; return t }
func (t target) in(metric string) target   { t.metric = metric; return t }
func (t target) asGoal() target            { t.goal = true; return t }

// A verdict is a target and how it went.
type verdict struct {
	Target   string  `json:"target"`
	Measured float64 `json:"measured"`
	Ratio    bool    `json:"ratio"`
	Outcome  string  `json:"outcome"`
}

const met, missed, notMeasured = "met", "MISSED", "not measured"

// judge fills in the medians and the verdicts.
func (c *caseResult) judge(targets []target) {
	for i := range c.Contenders {
		r := &c.Contenders[i]
		if r.Error != "" {
			continue
		}
		r.Median = metrics{}
		for _, m := range r.Rounds {
			for name := range m {
				r.Median[name] = median(valuesOf(name, r.Rounds))
			}
		}
	}
	for _, t := range targets {
		v := verdict{Target: t.describe(c.Metric), Ratio: t.against != "", Outcome: notMeasured}
		who := c.contender(t.who)
		value, ok := who.Median[cmp.Or(t.metric, who.Metric)]
		if v.Ratio {
			value, ok = who.ratio(c.contender(t.against), t.metric)
		}
		if ok {
			v.Measured, v.Outcome = value, missed
			if t.atLeast && value >= t.bound || !t.atLeast && value <= t.bound {
				v.Outcome = met
			}
		}
		c.Targets = append(c.Targets, v)
	}
}

// contender returns the one with that name, or one without results.
func (c *caseResult) contender(name string) contenderResult {
	for _, r := range c.Contenders {
		if r.Name == name && r.Error == "" {
			return r
		}
	}
	return contenderResult{}
}

// ratio returns the median of the ratios in each round. A shared machine's speed
// changes from one round to the next, and mostly falls on both alike.
func (r contenderResult) ratio(other contenderResult, metric string) (float64, bool) {
	var ratios []float64
	for i := range min(len(r.Rounds), len(other.Rounds)) {
		if theirs := other.Rounds[i][cmp.Or(metric, other.Metric)]; theirs > 0 {
			ratios = append(ratios, r.Rounds[i][cmp.Or(metric, r.Metric)]/theirs)
		}
	}
	if len(ratios) == 0 {
		return 0, false
	}
	return median(ratios), true
}

func (t target) describe(caseMetric string) string {
	s := t.who + " at most "
	if t.atLeast {
		s = t.who + " at least "
	}
	if t.goal {
		s = "goal: " + s
	}
	switch {
	case t.against != "" && t.metric != "":
		return fmt.Sprintf("%s%gx %s in %s", s, t.bound, t.against, labels[t.metric])
	case t.against != "":
		return fmt.Sprintf("%s%gx %s", s, t.bound, t.against)
	}
	return fmt.Sprintf("%s%g %s", s, t.bound, labels[cmp.Or(t.metric, caseMetric)])
}
