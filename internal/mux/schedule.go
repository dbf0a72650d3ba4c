package mux

import "github.com/udpfab/udpfab/internal/container"

// A schedule says whose frames go next. Statuses, resends and streams with little
// to send go first, in order. The others take turns, and get at least half of the path.
type schedule struct {
	held   container.List[Stream] // new streams, until the session admits them
	urgent container.List[Stream]
	bulk   container.List[Stream]

	urgentLead int // how many more bytes urgent has lately sent than bulk
	sentInTurn int // by the first of bulk
}

const (
	// maxUrgent is the most that a stream can have waiting and still go first.
	maxUrgent = 16 << 10
	// turn is about a train.
	turn = 60 << 10
)

// place puts s in the queue that it now belongs in, and reports whether it has joined one.
func (q *schedule) place(s *Stream) bool {
	queue := q.queueFor(s)
	if queue == s.queue {
		return false
	}
	if s.queue != nil {
		s.queue.Remove(&s.inQueue)
	}
	s.queue = queue
	if queue != nil {
		queue.Add(&s.inQueue, s)
	}
	return queue != nil
}

func (q *schedule) queueFor(s *Stream) *container.List[Stream] {
	ready, pressing := s.out.ready(), s.status.due || s.out.HasLost()
	switch {
	case ready == 0 && !pressing:
		return nil
	case !s.admitted:
		return &q.held
	case pressing || ready <= maxUrgent && s.queue != &q.bulk:
		return &q.urgent
	}
	return &q.bulk
}

// next returns the stream whose turn it is, or nil.
func (q *schedule) next() *Stream {
	if q.urgent.Empty() || q.urgentLead >= turn && !q.bulk.Empty() {
		return q.bulk.First()
	}
	return q.urgent.First()
}

// charge accounts for n bytes of s, whose turn it is.
func (q *schedule) charge(s *Stream, n int) {
	switch {
	case q.bulk.Empty():
		q.urgentLead = 0
	case s.queue == &q.urgent:
		q.urgentLead += n
	default:
		q.urgentLead = max(q.urgentLead-n, 0)
		q.sentInTurn += n
		if q.sentInTurn >= turn {
			q.sentInTurn = 0
			q.bulk.Remove(&s.inQueue)
			q.bulk.Add(&s.inQueue, s)
		}
	}
}

// HasHeld reports whether new streams wait for Admit. m may be nil.
func (m *Set) HasHeld() bool { return m != nil && !m.schedule.held.Empty() }

// Admit lets the new streams send. A session calls it when it has reason to think
// that the peer is there. Until then they are sure to be unseen.
func (m *Set) Admit() {
	q := &m.schedule
	for s := q.held.First(); s != nil; s = q.held.First() {
		s.admitted = true
		q.place(s)
	}
}

// HasFrames reports whether Append has anything. m may be nil.
func (m *Set) HasFrames() bool {
	return m != nil && (!m.schedule.urgent.Empty() || !m.schedule.bulk.Empty())
}

// HasBulk reports whether a stream has a long run of bytes to send.
func (m *Set) HasBulk() bool { return !m.schedule.bulk.Empty() }

// Backlog estimates how many bytes wait to be sent.
func (m *Set) Backlog() (n uint64) {
	for _, queue := range [...]container.List[Stream]{m.schedule.urgent, m.schedule.bulk} {
		if first, last := queue.First(), queue.Last(); first != nil {
			n += first.out.ready()
			if last != first {
				n += last.out.ready()
			}
		}
	}
	return n
}

// HasUrgent reports whether something should not wait for room for a whole train.
func (m *Set) HasUrgent() bool { return !m.schedule.urgent.Empty() }
