package coll

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"unicode"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// ErrMismatch reports ranks that made different calls, or a process that does not
// fit the job that it tried to join.
var ErrMismatch = errors.New("mismatch")

// A RankError says which rank broke a group.
//
// It matches rxd.ErrUnreachable if the rank has died or cannot be reached, [ErrMismatch]
// if it disagreed with another, and net.ErrClosed if it has closed the group. On a rank
// that gave up itself it matches the reason, such as the error of its context.
type RankError struct {
	Rank int // in the group
	Err  error
}

func (e *RankError) Error() string { return fmt.Sprintf("coll: rank %d: %v", e.Rank, e.Err) }

func (e *RankError) Unwrap() error { return e.Err }

// A cause is the way in which a rank breaks a group.
type cause string

const (
	gaveUp    cause = "gave up"
	disagreed cause = "disagreed"
	lost      cause = "lost"
	closed    cause = "closed"
	// asking is no fault. Such a notice only draws the answer of a rank that has closed the group.
	asking cause = "asking"
)

var sentinels = map[cause]error{
	gaveUp: errors.New("gave up"), disagreed: ErrMismatch, lost: rxd.ErrUnreachable, closed: net.ErrClosed,
}

// A notice is a fault that breaks a group. Its exported fields tell other ranks of it.
// As an error it matches its cause's sentinel and its reason.
type notice struct {
	Group   uint64
	JobRank int
	Cause   cause
	Reason  string
	Call    uint64 // the first that fails; earlier ones can still finish

	culprit *member
	err     error
	hearsay bool
}

func (f *notice) Error() string { return fmt.Sprintf("%s: %v", f.Cause, f.err) }

func (f *notice) Unwrap() []error { return []error{sentinels[f.Cause], f.err} }

func (m *member) fault(c cause, err error) *notice {
	return &notice{Group: m.group.id, JobRank: m.jobRank, Cause: c, Reason: err.Error(), culprit: m, err: err}
}

var errClosed = &notice{Cause: closed, err: errors.New("it has closed the group")}

func (n *node) handleNotice(from av.Addr, m *notice) {
	switch g := n.groups[m.Group]; {
	case g != nil && sentinels[m.Cause] != nil:
		g.notices = append(g.notices, m)
	case g == nil && m.Cause == asking:
		// A group is in the table before any other rank can use it, so it has been closed here.
		n.tellClosed(from, m.Group, m.Call)
	}
}

// ask has m say so if it has closed g. Its own notice may have been given up as undeliverable.
func (g *Group) ask(m *member) {
	if n := g.node; m.rank != g.rank && !m.gone {
		n.tell(n.peers[m.jobRank], expendable, control{Notice: &notice{Group: g.id, Cause: asking, Call: g.calls}})
	}
}

// mayBeLeftOut reports whether the last call is so long ago that the others may have given this rank up.
func (g *Group) mayBeLeftOut() bool {
	last := g.calledAt
	g.calledAt = g.node.clock.now()
	return g.calledAt.Sub(last) > g.node.timeout
}

func (n *node) tellClosed(to av.Addr, group, call uint64) {
	n.tell(to, expendable, control{Notice: &notice{Group: group, JobRank: n.rank, Cause: closed, Reason: errClosed.err.Error(), Call: call}})
}

// peerText makes what a peer sent fit to print.
func peerText(s string) error {
	return errors.New(strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, s))
}

// complete ends a send to m. A small one has an entry only if it failed.
func (m *member) complete(e *cq.Entry) {
	if e.Err != nil {
		m.lose(e.Err)
	} else {
		m.group.sending--
	}
}

func (l *lane) complete(e *cq.Entry) {
	if e.Err != nil && !errors.Is(e.Err, rxd.ErrTruncated) {
		l.from.lose(e.Err)
	} else {
		l.pending, l.received = false, e.Len
	}
}

func (m *member) lose(err error) {
	if g := m.group; g.loss == nil && !errors.Is(err, rxd.ErrCanceled) {
		g.loss = m.fault(lost, err)
	}
}

// readNotices notes who has gone, and keeps the fault that fails the earliest call.
// The caller holds node.mu.
func (g *Group) readNotices() {
	for _, m := range g.notices {
		rank := slices.IndexFunc(g.members, func(other member) bool { return other.jobRank == m.JobRank })
		if rank < 0 {
			continue
		}
		m.culprit, m.err, m.hearsay = &g.members[rank], peerText(m.Reason), true
		if m.Cause == lost || m.Cause == closed {
			m.culprit.gone = true
		}
		if g.heard == nil || m.Call < g.heard.Call {
			g.heard = m
		}
	}
	g.notices = nil
}

// dueFault returns what fails the current call, or nil. The caller holds node.mu.
func (g *Group) dueFault() *notice {
	g.readNotices()
	switch {
	case g.heard != nil && g.heard.Call <= g.calls:
		return g.heard
	case g.closing:
		return g.members[g.rank].fault(closed, errClosed.err)
	}
	return g.loss
}

// wait reports true once done, which runs under node.mu, holds. It reports false if the
// group is broken, or breaks first.
func (g *Group) wait(done func() bool) bool {
	if g.err != nil {
		return false
	}
	var f *notice
	err := g.node.await(g.ctx, g.wake, func() bool {
		f = g.dueFault()
		return f != nil || done()
	})
	if f != nil {
		g.fail(f)
	} else if err != nil {
		g.giveUp(err)
	}
	return g.err == nil
}

func (g *Group) giveUp(err error) { g.fail(g.members[g.rank].fault(gaveUp, err)) }

// fail breaks the group, takes back the caller's slices, and tells the other ranks.
//
// The first to notice tells them all, since those between might be computing. The rest
// tell only ranks that they have a session with. Any rank that waits for them is among
// those, and so learns the cause even if the first has died, or they now leave.
func (g *Group) fail(f *notice) {
	if g.err != nil {
		return
	}
	n := g.node
	g.err = &RankError{Rank: f.culprit.rank, Err: f}
	n.ep.Cancel(g.id)
	if f.Cause == lost {
		f.culprit.gone = true
	} else {
		f.Call = g.calls
	}
	var sends []*outcome
	for m := range g.others {
		if _, open := n.ep.PeerStats(n.peers[m.jobRank]); !m.gone && (open || !f.hearsay) {
			sends = append(sends, n.tell(n.peers[m.jobRank], essential, control{Notice: f}))
		}
	}
	if !f.hearsay {
		n.linger(sends...) // The caller may well exit at once.
	}
}
