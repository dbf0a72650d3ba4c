package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A benchCase is one job on one network, done by several contenders.
type benchCase struct {
	group, name, title string
	metric             string // what the contenders are ranked by
	network            network
	deployment         *deployment // nil: each process is pinned to a core of its own
	stretch            int         // multiplies the duration, where things take time to settle
	maxRounds          int         // if not zero, for a case whose runs are too long to repeat
	contenders         []contender
	targets            []target
}

// A network is what a case runs on. The zero value is the plain host pair.
type network struct {
	testnet.Config
	oneHost bool                // both sides in one host, on loopback
	prepare func(*testnet.Pair) // before the processes start
	midway  func(*testnet.Pair) // halfway through the measured time

	spineRate      float64 // if not zero, Rails counts equal routes of this rate
	midwayOnSpines func(*testnet.Spines)
}

// A contender is one way to do a case's job.
type contender struct {
	name   string
	job    job
	metric string // if it cannot give the case's
	beside *job   // competing traffic between two more processes
	crowd  *job   // other clients of the same server, which go first
	alone  bool   // a client without a server
	spread bool   // on every core, not pinned to one
}

func (k contender) ours() bool {
	return strings.HasPrefix(k.job.Transport, "rxd") || k.job.Transport == "udpx"
}

// The client has the first core and the server the second.
const clientCore, serverCore, anyCore = 0, 1, -1

// crowdPerProcess keeps each process of a crowd within its limit on descriptors.
const crowdPerProcess = 2000

// patience is how long a process may take to get ready or to answer.
const patience = 30 * time.Second

// runCase takes the contenders in turn, so that a change in the machine's speed
// falls on all alike. One that fails or is skipped is not tried again.
func runCase(c benchCase, opts options) caseResult {
	res := caseResult{Group: c.group, Name: c.name, Title: c.title, Metric: c.metric}
	chosen := slices.DeleteFunc(slices.Clone(c.contenders), func(k contender) bool { return !opts.contenders.MatchString(k.name) })
	for _, k := range chosen {
		res.Contenders = append(res.Contenders, contenderResult{Name: k.name, Ours: k.ours(), Metric: cmp.Or(k.metric, c.metric)})
	}
	for round := range c.rounds(opts) {
		for i, k := range chosen {
			r := &res.Contenders[i]
			if r.Error != "" || r.Skipped != "" {
				continue
			}
			t := &trial{benchCase: c, contender: k, duration: c.duration(opts)}
			if opts.profiles != "" && k.ours() {
				t.profile = filepath.Join(opts.profiles, fmt.Sprintf("%s.%s.%d", c.name, k.name, round+1))
			}
			var skip skipped
			switch m, err := undisturbed(c.retries(opts), t.run); {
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

func (c benchCase) rounds(opts options) int {
	return min(opts.rounds, cmp.Or(c.maxRounds, opts.rounds))
}

func (c benchCase) retries(opts options) int {
	if c.maxRounds != 0 || c.deployment != nil {
		return 0
	}
	return opts.retries
}

func (c benchCase) duration(opts options) time.Duration {
	return opts.duration * time.Duration(max(c.stretch, 1))
}

// A trial is one run of one contender, on a network of its own. It is the
// testnet.TB of that network, and fails by panicking as far as run.
type trial struct {
	benchCase benchCase
	contender contender
	duration  time.Duration
	profile   string // the start of each profile's path

	client, server *testnet.Host
	cleanups       []func()
}

type (
	abort   struct{ error }
	skipped string
)

func (s skipped) Error() string { return string(s) }

func (t *trial) Helper()                           {}
func (t *trial) Cleanup(f func())                  { t.cleanups = append(t.cleanups, f) }
func (t *trial) Fatalf(format string, args ...any) { panic(abort{fmt.Errorf(format, args...)}) }
func (t *trial) Skipf(format string, args ...any) {
	panic(abort{skipped(fmt.Sprintf(format, args...))})
}

func (t *trial) run() (m metrics, err error) {
	t.cleanups = nil
	attempt := func(f func()) {
		defer func() {
			switch r := recover().(type) {
			case nil:
			case abort:
				err = errors.Join(err, r.error)
			default:
				panic(r)
			}
		}()
		f()
	}
	attempt(func() {
		start := readCoreTime()
		m = t.measure()
		m[stolen] = readCoreTime().stolenSince(start)
	})
	for _, cleanup := range slices.Backward(t.cleanups) {
		attempt(cleanup)
	}
	return m, err
}

func (t *trial) measure() metrics {
	k, nw := t.contender, t.benchCase.network
	if k.job.Variant == "xdp" {
		testnet.NeedRoot(t)
	}
	midway := t.build(nw)
	switch k.job.Transport {
	case "fi_pingpong":
		return t.fiPingpong()
	case "ucx_perftest":
		return t.ucxPerftest()
	case "rxd-coll":
		return t.collAllReduce()
	case "open-mpi":
		return t.mpiAllReduce()
	}

	sides := t.startAll()
	tell := func() {
		for _, s := range sides {
			if _, err := fmt.Fprintln(s.Stdin); err != nil {
				t.Fatalf("the %s has gone: %v", s.role, s.Wait())
			}
		}
	}
	time.Sleep(t.duration / 3) // to warm up
	tell()
	time.Sleep(t.duration / 2)
	if midway != nil {
		midway()
	}
	time.Sleep(t.duration / 2)
	tell()
	reports := make(map[string][]metrics)
	for _, s := range sides {
		var m metrics
		t.read(s, &m)
		reports[s.role] = append(reports[s.role], m)
	}
	byRole := make(map[string]metrics)
	for role, all := range reports {
		byRole[role] = merge(all)
	}
	return combine(byRole)
}

// build makes the trial's hosts, and returns what to do to them midway, or nil.
func (t *trial) build(nw network) (midway func()) {
	if nw.spineRate > 0 {
		s := testnet.NewSpines(t, nw.Config)
		s.LimitEach(nw.spineRate, 256<<10)
		t.client, t.server = s.A, s.B
		if nw.midwayOnSpines == nil {
			return nil
		}
		return func() { nw.midwayOnSpines(s) }
	}
	nw.StaticNeighbours = true
	pair := testnet.NewPair(t, nw.Config)
	t.client, t.server = pair.A, pair.B
	if nw.oneHost {
		t.server = pair.A
	}
	if nw.prepare != nil {
		nw.prepare(pair)
	}
	if nw.midway == nil {
		return nil
	}
	return func() { nw.midway(pair) }
}

// A side is one process of a trial.
type side struct {
	*testnet.Process
	role string
}

func (t *trial) startAll() (sides []side) {
	if d := t.benchCase.deployment; d != nil {
		return t.startDeployed(d)
	}
	start := func(role string, core int, j job) (g greeting) {
		s := t.start(role, core, j)
		t.read(s, &g)
		sides = append(sides, s)
		return g
	}
	serve := func(role string, j job) greeting {
		j.Server = true
		return start(role, serverCore, j)
	}
	k := t.contender
	if k.beside != nil {
		j := *k.beside
		j.Peer = serve("other server", j)
		start("other client", clientCore, j)
	}
	if !k.alone {
		k.job.Peer = serve("server", k.job)
	}
	if k.crowd != nil {
		j := *k.crowd
		j.Peer = k.job.Peer
		for left := j.Crowd; left > 0; left -= j.Crowd {
			j.Crowd = min(left, crowdPerProcess)
			start("crowd", clientCore, j)
		}
	}
	if k.spread {
		start("client", anyCore, k.job)
	} else {
		start("client", clientCore, k.job)
	}
	return sides
}

func (t *trial) start(role string, core int, j job) side {
	host := t.client
	if j.Server {
		host = t.server
	}
	for _, nic := range host.NICs {
		j.Local, j.NICs = append(j.Local, nic.IPv4), append(j.NICs, nic.Name)
	}
	if t.benchCase.network.oneHost {
		j.Local = []netip.Addr{loopback}
	}
	if t.profile != "" && (role == "client" || role == "server") {
		j.Profile = t.profile + "." + role + ".pprof"
	}
	arg, err := json.Marshal(j)
	if err != nil {
		t.Fatalf("%v", err)
	}
	return side{host.StartPinned(core, worker.Command(string(arg))), role}
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func (t *trial) read(s side, into any) {
	line, err := s.ReadLineWithin(patience)
	if err == nil {
		err = json.Unmarshal([]byte(line), into)
	}
	if err != nil {
		s.Kill()
		t.Fatalf("no answer from the %s: %v (%v)", s.role, err, s.Wait())
	}
}
