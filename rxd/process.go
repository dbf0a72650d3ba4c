package rxd

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"sync"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/observe"
)

// This file lets a process look at all of its endpoints. It implements package internal/observe.

func init() {
	observe.CountProcess = func() observe.Counts { return sumProcess(true).counts }
	observe.CountEndpoint = func(endpoint any, sum *observe.Counts) {
		for _, e := range endpoint.(*Endpoint).allEngines() {
			e.count(sum)
		}
	}
	observe.List = listSessions
}

// process has an entry for each engine that is open, and the totals of those that have closed.
var process = struct {
	mu     sync.Mutex // It is taken under an engine's lock, and never the other way round.
	open   map[*Endpoint]*processEntry
	closed totals
}{open: make(map[*Endpoint]*processEntry)}

// A processEntry keeps a reader that overlaps Close from seeing more than goes into process.closed.
type processEntry struct {
	mu    sync.Mutex
	final *totals // nil until the engine has closed
}

type totals struct {
	stats  Stats
	counts observe.Counts
}

func (t *totals) add(more *totals) {
	addCounters(reflect.ValueOf(&t.stats).Elem(), reflect.ValueOf(more.stats))
	t.counts.Merge(&more.counts)
}

// ProcessStats returns the sums over every endpoint that the process has opened, including
// those behind stream.Listen and stream.Dial. An endpoint that closes stays in the totals.
func ProcessStats() Stats { return sumProcess(false).stats }

// sumProcess adds up either the counts or the stats of the open engines, and the closed ones' totals.
func sumProcess(counts bool) (sum totals) {
	process.mu.Lock()
	open := maps.Clone(process.open)
	sum.add(&process.closed)
	process.mu.Unlock()
	for e, entry := range open {
		entry.mu.Lock()
		switch {
		case entry.final != nil:
			sum.add(entry.final)
		case counts:
			e.count(&sum.counts)
		default:
			sum.add(&totals{stats: e.ownStats()})
		}
		entry.mu.Unlock()
	}
	return sum
}

// enterProcess takes an engine that has just opened.
func (e *Endpoint) enterProcess() {
	if e.simulated { // Only the simulation's own goroutine may touch it.
		return
	}
	process.mu.Lock()
	defer process.mu.Unlock()
	process.open[e] = new(processEntry)
}

// leaveProcess keeps the totals of an engine that has closed.
func (e *Endpoint) leaveProcess() {
	process.mu.Lock()
	entry := process.open[e]
	process.mu.Unlock()
	if entry == nil {
		return
	}
	entry.mu.Lock()
	defer entry.mu.Unlock()
	final := &totals{stats: e.ownStats()}
	final.stats.Peers, final.stats.Unexpected, final.stats.Allocated = 0, 0, 0
	e.count(&final.counts)
	entry.final = final

	process.mu.Lock()
	defer process.mu.Unlock()
	process.closed.add(final)
	delete(process.open, e)
}

// count adds the figures of one engine to sum.
func (e *Endpoint) count(sum *observe.Counts) {
	e.engine.Lock()
	defer e.engine.Unlock()
	sum.Merge(&e.stats.Counts)
	var d observe.Stream
	for s := range e.peers.sessions.All {
		s.describeStreams(&d, "", func() {
			switch {
			case d.State == observe.Opening || d.State == observe.Closing:
			case d.Kind == observe.KindCall:
				sum.RunningCalls++
			default:
				sum.OpenConnections++
			}
			if d.Limit == observe.LimitReader {
				sum.WaitingForReader++
			}
		})
	}
}

// describeStreams puts each connection or call of the session in d, and calls each for it.
func (s *session) describeStreams(d *observe.Stream, limit string, each func()) {
	if s.attachment == nil || s.err != nil {
		return
	}
	for stream := range s.attachment.streams.All {
		if stream.Describe(d, limit) {
			each()
		}
	}
}

func listSessions() []observe.Session {
	process.mu.Lock()
	open := slices.Collect(maps.Keys(process.open))
	process.mu.Unlock()
	all := []observe.Session{}
	for _, e := range open {
		e.engine.Lock()
		for s := range e.peers.sessions.All {
			if s.err == nil {
				all = append(all, s.describe())
			}
		}
		e.engine.Unlock()
	}
	slices.SortStableFunc(all, func(a, b observe.Session) int { return cmp.Or(a.Local.Compare(b.Local), a.Remote.Compare(b.Remote)) })
	return all
}

func (s *session) describe() observe.Session {
	stats := s.stats()
	d := observe.Session{
		Local: s.e.local, Remote: s.from, Service: "rxd", State: observe.Opening, Unanswered: stats.Unanswered.Seconds(), Streams: []observe.Stream{},
		Flow: observe.Flow{Sent: stats.BytesSent, Received: stats.BytesReceived, Resends: stats.Retransmits, Limit: string(stats.Limit)},
	}
	if s.opened {
		d.State = "open"
	}
	if s.attachment != nil {
		d.Service = s.e.set.layer.Service.String()
		d.Local, _ = s.attachment.Addrs()
	}
	for _, path := range stats.Paths {
		if path.Up {
			d.RTT = max(d.RTT, path.RTT.Seconds())
			d.Window += uint64(path.Window)
			d.InFlight += path.InFlight
		}
	}
	var stream observe.Stream
	s.describeStreams(&stream, d.Limit, func() { d.Streams = append(d.Streams, stream) })
	return d
}

func (l *layerEngine) Counts() *observe.Counts { return &l.stats.Counts }
func (l *layerEngine) CallTime() clock.Instant { return (*Endpoint)(l).callTime() }
