package rxd

import (
	"crypto/tls"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// With TLS, each inserted handle stands for a name, and the handles of an address
// share its session. An operation uses a session only once the peer has proved the
// name of the operation's own handle. If it cannot, that operation fails alone.

// A certification is what a session's peer has proved. It is empty for a session
// without certificates, which passes under every name.
type certification struct {
	conn    channel.Certified
	state   *tls.ConnectionState // nil until the session has opened
	proof   *tlsauth.Proof       // likewise; state is a part of it
	checks  []*nameCheck
	handles []av.Addr // once it has ended, those that stood for it
	expects bool      // conn has been given a name
}

// A nameCheck finds out whether a session's peer has a name.
type nameCheck struct {
	name    string
	passed  bool // or it is the name dialled, without which the session does not open
	failed  bool // the last time that it ran
	running bool
	waiting []waitingOp
}

// A waitingOp is an operation that goes on when a check ends, unless it has been cancelled.
type waitingOp struct {
	*operation
	serialThen uint64
	resume     func()
}

func (w waitingOp) isPending() bool { return w.pending && w.serial == w.serialThen }

// expectedName returns what the certificate of a handle's peer must be valid for.
// It is empty without TLS, and for a stranger, who may be anyone that passes.
func (t *peerTable) expectedName(entry addrtab.Entry) string {
	if t.policy == nil || entry.Stranger || !entry.Addr.IsValid() {
		return ""
	}
	return t.policy.Name(entry.Name, entry.Addr.Addr())
}

// namesAt yields the handles that were inserted for an address, with their expected names.
func (t *peerTable) namesAt(addr channel.Address) iter.Seq2[av.Addr, string] {
	return func(yield func(av.Addr, string) bool) {
		if t.policy == nil {
			return
		}
		for _, h := range t.vector.AllInserted(t.spelledByVector(addr.AddrPort)) {
			entry, ok := t.vector.Lookup(h)
			if ok && !yield(av.Addr(h).WithContext(addr.Context), t.expectedName(entry)) {
				return
			}
		}
	}
}

// isExpectedAt reports whether s's peer may have an address: it has proved a name
// under which that was inserted, or there is none.
func (s *session) isExpectedAt(addr channel.Address) bool {
	expected := true
	for _, name := range s.e.peers.namesAt(addr) {
		if s.hasProved(name) {
			return true
		}
		expected = false
	}
	return expected
}

// certifyDialled has a session that we dial open only if its peer has a name.
func (s *session) certifyDialled(name string) {
	if s.cert.conn != nil {
		s.cert.pass(s.cert.check(name))
	}
}

// certifyOpened takes the result of the handshake, and checks the other names.
func (s *session) certifyOpened() {
	c := &s.cert
	if c.conn == nil {
		return
	}
	proof, names := c.conn.TLS()
	c.proof, c.state = proof, &proof.State
	for _, name := range names {
		c.pass(c.check(name))
	}
	s.id = av.Addr(s.e.peers.vector.NewSessionHandle())
	s.e.peers.certificates.byHandle.Set(s.id, c.state)
	for _, check := range c.checks {
		s.runCheck(check)
	}
}

func (c *certification) find(name string) *nameCheck {
	for _, check := range c.checks {
		if check.name == name {
			return check
		}
	}
	return nil
}

// check returns the check of a name, which may be new.
func (c *certification) check(name string) *nameCheck {
	check := c.find(name)
	if check == nil {
		check = &nameCheck{name: name}
		c.checks = append(c.checks, check)
	}
	return check
}

func (c *certification) pass(check *nameCheck) {
	check.passed = true
	if !c.expects {
		c.expects = true
		c.conn.Expect(check.name)
	}
}

// hasProved reports whether s's peer is known to have a name, which may be empty.
func (s *session) hasProved(name string) bool {
	if name == "" || s.cert.conn == nil {
		return true
	}
	check := s.cert.find(name)
	return check != nil && check.passed
}

// mayProve reports whether s's peer has a name, or is likely to pass its check.
func (s *session) mayProve(name string) bool {
	if s.hasProved(name) {
		return true
	}
	if check := s.cert.find(name); s.cert.state == nil || check != nil && check.failed {
		return false
	}
	return !s.e.peers.policy.RulesOut(s.cert.state, name)
}

// checkInsertedNames has s's peer prove the names of its address ahead of any
// operation, since a region may have been registered for one of them.
func (s *session) checkInsertedNames() {
	for _, name := range s.e.peers.namesAt(s.name()) {
		if !s.hasProved(name) && s.mayProve(name) {
			s.runCheck(s.cert.check(name))
		}
	}
}

// awaitName has o wait for s's peer to prove o's name, and then calls resume. A name
// that has failed is checked again, because a callback may have changed its mind.
func (s *session) awaitName(o *operation, resume func()) {
	check := s.cert.check(o.name)
	if len(check.waiting) == cap(check.waiting) {
		check.waiting = slices.DeleteFunc(check.waiting, func(w waitingOp) bool { return !w.isPending() })
		check.waiting = slices.Grow(check.waiting, len(check.waiting))
	}
	check.waiting = append(check.waiting, waitingOp{o, o.serial, resume})
	s.runCheck(check)
}

// runCheck starts a check off the poll, unless it is needless or must wait for the handshake.
func (s *session) runCheck(check *nameCheck) {
	e, state := s.e, s.cert.state
	if check.passed || check.running || state == nil {
		return
	}
	check.running = true
	var failure *tlsauth.Failure
	e.offload(func() {
		failure = checkWithin(e.cfg.PeerTimeout, e.peers.policy, state, check.name)
	}, func(clock.Instant) { s.endCheck(check, failure) })
}

// checkWithin is Policy.CheckAsDialled that gives up on a callback.
func checkWithin(limit time.Duration, policy *tlsauth.Policy, state *tls.ConnectionState, name string) *tlsauth.Failure {
	result := make(chan *tlsauth.Failure, 1)
	go func() { result <- policy.CheckAsDialled(*state, name) }()
	select {
	case failure := <-result:
		return failure
	case <-time.After(limit):
		return &tlsauth.Failure{Kind: tlsauth.TimedOut, Text: fmt.Sprintf("a callback of Config.TLS has not returned in %v", limit)}
	}
}

func (s *session) endCheck(check *nameCheck, failure *tlsauth.Failure) {
	e, waiting := s.e, check.waiting
	check.running, check.failed, check.waiting = false, failure != nil, nil
	var err error
	switch {
	case failure != nil:
		e.stats.Drop(string(failure.Kind))
		err = &channel.PeerError{Err: ErrUnreachable, Cause: failure.Cause, Peer: s.location(), Reason: failure.Text, Heard: true}
		if s.reject() {
			err = nil
		}
	case s.err != nil:
		check.passed = true
	default:
		s.cert.pass(check)
	}
	e.dirty = true
	for _, w := range waiting {
		switch {
		case !w.isPending():
		case err != nil:
			w.request.cancel(err)
		default:
			w.resume()
		}
	}
}

// reject follows a failed check. A live session gives up a handle for that name.
// An ended one may only have had the address before the peer that is meant. If so,
// reject leaves its messages to receives from any peer, and reports true.
func (s *session) reject() (outOfTheWay bool) {
	switch {
	case s.err == nil:
		s.e.peers.refreshHandle(s)
	case s.stranger || len(s.address.sessions) > 0:
		s.e.moveMessages(s.peer, new(peer), func(other *session) bool { return other == s })
		s.address.removeEnded(s)
		return true
	}
	return false
}

// releaseChecks deals with the operations that wait for a name when s ends.
func (s *session) releaseChecks(superseded bool) {
	// A handshake that has failed under one name may pass under another.
	cause, ok := errors.AsType[*channel.PeerError](s.err)
	again := superseded || !s.opened && ok && cause.Heard
	for _, check := range s.cert.checks {
		waiting := check.waiting
		check.waiting = nil
		for _, w := range waiting {
			_, isReceive := w.request.(*receive)
			switch {
			case !w.isPending():
			case isReceive && s.opened: // Its message may have arrived.
				check.waiting = append(check.waiting, w)
			case again:
				w.resume()
			default:
				w.request.cancel(s.err)
			}
		}
	}
}

// unproved returns a session whose messages count as those of a, and whose peer has
// not proved a name, or nil. The name may be empty, and a is then not used. A live
// session at a vouches for the same peer's sessions at other addresses.
func (a *address) unproved(name string) *session {
	if name == "" {
		return nil
	}
	for _, other := range a.peer.addresses {
		if other != a && len(a.sessions) > 0 {
			continue
		}
		for _, sessions := range [...][]*session{other.sessions, other.ended} {
			for _, s := range sessions {
				if (s.err == nil || s.peer == a.peer) && !s.hasProved(name) {
					return s
				}
			}
		}
	}
	return nil
}

func (a *address) removeEnded(s *session) {
	a.ended = slices.DeleteFunc(a.ended, func(other *session) bool { return other == s })
}

// recheckReceives keeps the receives that are posted for s's address from its
// messages until it has proved their names.
func (s *session) recheckReceives() {
	if s.cert.conn == nil {
		return
	}
	if s.peer.namedExpress > 0 {
		s.e.promoteAllReceives()
	}
	for _, r := range slices.Collect(s.peer.named.All) {
		if r.state == posted && r.address == s.address && !s.hasProved(r.name) {
			r.unpost()
			r.matchOrPost()
		}
	}
}
