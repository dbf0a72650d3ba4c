package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A benchCase is one job on one network, done by several contenders.
type benchCase struct {
	group, name, title string
	metric             string      // what the contenders are ranked by
	network            network     // nil: the plain host pair
	deployment         *deployment // nil: each process is pinned to a core of its own
	stretch            int         // multiplies the duration, where things take time to settle
	maxRounds          int         // if not zero, for a case whose runs are too long to repeat
	contenders         []contender
	targets            []target
}

// patience is how long a process may take to get ready or to answer.
const patience = 30 * time.Second

// runCase takes the contenders in turn, so that a change in the machine's speed
// falls on all alike. One that fails or is skipped is not tried again.
func runCase(c benchCase, opts options) caseResult {
	res := caseResult{Group: c.group, Name: c.name, Title: c.title, Metric: c.metric}
	for _, k := range c.contenders {
		r := contenderResult{Name: k.name, Ours: !k.rival, Metric: c.metric}
		if k.meanOnly && c.metric == p50 {
			r.Metric = mean
		}
		res.Contenders = append(res.Contenders, r)
	}
	for round := range min(opts.rounds, cmp.Or(c.maxRounds, opts.rounds)) {
		for i, k := range c.contenders {
			r := &res.Contenders[i]
			if r.Error != "" || r.Skipped != "" {
				continue
			}
			t := trial{benchCase: c, contender: k, duration: opts.duration * time.Duration(max(c.stretch, 1))}
			if opts.profiles != "" && r.Ours {
				t.profile = filepath.Join(opts.profiles, fmt.Sprintf("%s.%s.%d", c.name, k.name, round+1))
			}
			var skip testnet.Skipped
			switch m, err := t.run(); {
			case errors.As(err, &skip):
				r.Skipped = string(skip)
			case err != nil:
				r.Error = err.Error()
			case m[r.Metric] == 0 && r.Ours:
				r.Error = "nothing was completed in " + t.duration.String()
			default:
				r.Rounds = append(r.Rounds, m)
			}
		}
	}
	res.judge(c.targets)
	return res
}

// A trial is one run of one contender, on a network of its own.
type trial struct {
	testnet.TB
	benchCase benchCase
	contender contender
	duration  time.Duration
	profile   string // the start of each profile's path

	client, server *testnet.Host
	midway         func() // if not nil, a fault that comes halfway through the measured time
	sides          []side
}

// A side is one process of a trial.
type side struct {
	*testnet.Process
	role role
}

func (t *trial) run() (m metrics, err error) {
	err = testnet.Run(func(tb testnet.TB) {
		t.TB = tb
		m = t.measure()
	})
	return m, err
}

func (t *trial) measure() metrics {
	if t.contender.needsRoot {
		testnet.NeedRoot(t)
	}
	t.connect()
	if t.contender.selfTimed != nil {
		return t.contender.selfTimed(t)
	}

	t.startAll()
	time.Sleep(t.duration / 3) // to warm up
	t.tellAll()
	time.Sleep(t.duration / 2)
	if t.midway != nil {
		t.midway()
	}
	time.Sleep(t.duration / 2)
	t.tellAll()
	reports := make(map[role][]metrics)
	for _, s := range t.sides {
		var m metrics
		t.read(s, &m)
		reports[s.role] = append(reports[s.role], m)
	}
	return combine(reports)
}

// tellAll begins the measured time, or ends it.
func (t *trial) tellAll() {
	for _, s := range t.sides {
		if _, err := fmt.Fprintln(s.Stdin); err != nil {
			t.Fatalf("the %s has gone: %v", s.role, s.Wait())
		}
	}
}

func (t *trial) nextLine(s side, limit time.Duration) string {
	line, err := s.ReadLineWithin(limit)
	if err != nil {
		s.Kill()
		t.Fatalf("no answer from the %s: %v (%v)", s.role, err, s.Wait())
	}
	return line
}

func (t *trial) read(s side, into any) {
	t.check("read from the "+string(s.role), json.Unmarshal([]byte(t.nextLine(s, patience)), into))
}

func (t *trial) check(doing string, err error) {
	if err != nil {
		t.Fatalf("%s: %v", doing, err)
	}
}
