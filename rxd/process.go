package rxd

import (
	"cmp"
	"iter"
	"slices"
	"sync"

	"github.com/udpfab/udpfab/internal/observe"
)

// This file lets a process look at all of its endpoints. It implements package internal/observe.

func init() {
	observe.CountProcess = process.counts
	observe.CountEndpoint = func(endpoint any) observe.Counts { return endpoint.(*Endpoint).ledger.counts() }
	observe.List = listSessions
}

// A ledger adds up the figures of some engines, and keeps the totals of those that have gone.
type ledger struct {
	engines sync.Map // An engine may start under another's lock, so it enters without mu.

	mu         sync.Mutex // It is taken before an engine's lock.
	goneStats  Stats
	goneCounts observe.Counts
}

// process has every engine but those of simulations, which only their own goroutine may touch.
var process ledger

// ProcessStats returns the sums over every endpoint that the process has opened, including
// those behind stream.Listen and stream.Dial. An endpoint that closes stays in the totals.
func ProcessStats() Stats { return process.stats() }

func (l *ledger) stats() Stats           { return addUp(l, &l.goneStats, (*Endpoint).ownStats) }
func (l *ledger) counts() observe.Counts { return addUp(l, &l.goneCounts, (*Endpoint).ownCounts) }

func addUp[T any](l *ledger, gone *T, read func(*Endpoint) T) (sum T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	observe.Add(&sum, *gone)
	for e := range l.engines.Range {
		observe.Add(&sum, read(e.(*Endpoint)))
	}
	return sum
}

// retire lets go of an engine that has closed.
func (l *ledger) retire(e *Endpoint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, listed := l.engines.LoadAndDelete(e); listed {
		final := e.ownStats()
		final.Peers, final.Unexpected, final.Allocated = 0, 0, 0
		observe.Add(&l.goneStats, final)
		observe.Add(&l.goneCounts, e.ownCounts())
	}
}

func (e *Endpoint) ownCounts() (c observe.Counts) {
	e.engine.Lock()
	defer e.engine.Unlock()
	observe.Add(&c, e.stats.Counts)
	c.ReaderWait = e.attached.streams.ReaderWait.Read(e.engine.Now())
	for s := range e.peers.sessions.All {
		for d := range s.describeStreams("") {
			switch {
			case d.State == observe.Opening || d.State == observe.Closing:
			case d.Kind == observe.KindCall:
				c.RunningCalls++
			default:
				c.OpenConnections++
			}
			if d.Limit == observe.LimitReader {
				c.WaitingForReader++
			}
		}
	}
	return c
}

// describeStreams yields the connections or calls of a session that has the given limit.
func (s *session) describeStreams(limit string) iter.Seq[observe.Stream] {
	return func(yield func(observe.Stream) bool) {
		if s.attachment == nil {
			return
		}
		var d observe.Stream
		for stream := range s.attachment.streams.All {
			if stream.Describe(&d, limit) && !yield(d) {
				return
			}
		}
	}
}

func listSessions() []observe.Session {
	all := []observe.Session{}
	for e := range process.engines.Range {
		eachSession(func(s *session) { all = append(all, s.describe()) }, e.(*Endpoint))
	}
	slices.SortStableFunc(all, func(a, b observe.Session) int { return cmp.Or(a.Local.Compare(b.Local), a.Remote.Compare(b.Remote)) })
	return all
}

func (s *session) describe() observe.Session {
	stats := s.stats()
	d := observe.Session{
		Local: s.e.local, Remote: s.from, Service: "rxd", State: observe.Opening, Unanswered: stats.Unanswered.Seconds(),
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
	d.Streams = slices.AppendSeq([]observe.Stream{}, s.describeStreams(d.Limit))
	return d
}
