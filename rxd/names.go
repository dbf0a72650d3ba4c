package rxd

import (
	"crypto/tls"
	"errors"
	"fmt"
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
	state   *tls.ConnectionState  // nil until the session has opened
	proof   *tlsauth.Proof        // likewise; state is a part of it
	first   string                // the name that passed first, which the channel expects
	checks  map[string]checkState // by name; nil without certificates
	waiting []waitingOp
	ended   *departure // nil unless it has opened and ended
}

func (c *certification) isRequired() bool { return c.checks != nil }

// A checkState is how far it is known whether a session's peer has a name.
type checkState uint8

const (
	checkPassed checkState = 1 << iota // or it is the name dialled, without which the session does not open
	checkFailed                        // the last time that it ran
	checkRunning
)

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

// namesAt returns the expected names of the handles that were inserted for an address. Without TLS there are none.
func (t *peerTable) namesAt(addr channel.Address) (names []string) {
	if t.policy == nil {
		return nil
	}
	for _, h := range t.vector.AllInserted(t.spelledByVector(addr.AddrPort)) {
		if entry, ok := t.vector.Lookup(h); ok {
			names = append(names, t.expectedName(entry))
		}
	}
	return names
}

// provedHandles returns the handles of an address whose names s's peer has proved with a certificate.
func (s *session) provedHandles(addr channel.Address) (proved []uint64) {
	t := &s.e.peers
	for _, h := range t.vector.AllInserted(t.spelledByVector(addr.AddrPort)) {
		if entry, ok := t.vector.Lookup(h); ok && t.policy != nil && s.hasProved(t.expectedName(entry)) {
			proved = append(proved, h)
		}
	}
	return proved
}

// certifyOpened takes the result of the handshake, and checks the other names.
func (s *session) certifyOpened() {
	c := &s.cert
	if !c.isRequired() {
		return
	}
	proof, names := s.native.TLS()
	c.proof, c.state = proof, &proof.State
	for _, name := range names {
		s.pass(name)
	}
	s.id = av.Addr(s.e.peers.vector.NewSessionHandle())
	s.e.peers.certificates.byHandle.Set(s.id, c.state)
	for _, w := range c.waiting {
		if w.isPending() {
			s.runCheck(w.name)
		}
	}
}

// pass notes that s's peer has a name.
func (s *session) pass(name string) {
	c := &s.cert
	c.checks[name] = checkPassed
	if c.first == "" && s.err == nil {
		c.first = name
		s.native.Expect(name)
	}
}

// takeWaiting takes out the pending operations that picks selects, and forgets those that have ended.
func (c *certification) takeWaiting(picks func(*operation) bool) (taken []waitingOp) {
	c.waiting = slices.DeleteFunc(c.waiting, func(w waitingOp) bool {
		picked := w.isPending() && picks(w.operation)
		if picked {
			taken = append(taken, w)
		}
		return picked || !w.isPending()
	})
	return taken
}

// release has operations go on, or else ends them with err. One may end another.
func release(waiting []waitingOp, err error) {
	for _, w := range waiting {
		switch {
		case !w.isPending():
		case err != nil:
			w.cancel(err)
		default:
			w.resume()
		}
	}
}

// hasProved reports whether s's peer is known to have a name, which may be empty.
func (s *session) hasProved(name string) bool {
	return name == "" || !s.cert.isRequired() || name == s.cert.first || s.cert.checks[name] == checkPassed
}

// mayProve reports whether s's peer has a name, or is likely to pass its check.
func (s *session) mayProve(name string) bool {
	c := &s.cert
	return s.hasProved(name) || c.state != nil && c.checks[name]&checkFailed == 0 && !s.e.peers.policy.RulesOut(c.state, name)
}

// checkInsertedNames has s's peer prove the names of its address ahead of any
// operation, since a region may have been registered for one of them.
func (s *session) checkInsertedNames() {
	for _, name := range s.e.peers.namesAt(s.name()) {
		if !s.hasProved(name) && s.mayProve(name) {
			s.runCheck(name)
		}
	}
}

// awaitName has o wait for s's peer to prove o's name, and then calls resume. A name
// that has failed is checked again, because a callback may have changed its mind.
func (s *session) awaitName(o *operation, resume func()) {
	c := &s.cert
	if len(c.waiting) == cap(c.waiting) {
		c.takeWaiting(func(*operation) bool { return false })
		c.waiting = slices.Grow(c.waiting, len(c.waiting))
	}
	c.waiting = append(c.waiting, waitingOp{o, o.serial, resume})
	s.runCheck(o.name)
}

// runCheck starts a check off the poll, unless it is needless or must wait for the handshake.
func (s *session) runCheck(name string) {
	e, state := s.e, s.cert.state
	if s.cert.checks[name]&(checkPassed|checkRunning) != 0 || state == nil {
		return
	}
	s.cert.checks[name] |= checkRunning
	var failure *tlsauth.Failure
	e.offload(func() {
		failure = checkWithin(e.cfg.PeerTimeout, e.peers.policy, state, name)
	}, func(clock.Instant) { s.endCheck(name, failure) })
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

func (s *session) endCheck(name string, failure *tlsauth.Failure) {
	waiting := s.cert.takeWaiting(func(o *operation) bool { return o.name == name })
	var err error
	if failure == nil {
		s.pass(name)
	} else {
		s.cert.checks[name] = checkFailed
		s.e.stats.Drop(string(failure.Kind))
		if outOfTheWay := s.reject(); !outOfTheWay {
			err = &channel.PeerError{Err: ErrUnreachable, Cause: failure.Cause, Peer: s.location(), Reason: failure.Text, Heard: true}
		}
	}
	s.e.dirty = true
	release(waiting, err)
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
		s.address.ended = without(s.address.ended, s)
		return true
	}
	return false
}

// releaseChecks deals with the operations that wait for a name when s ends.
func (s *session) releaseChecks(superseded bool) {
	err := s.err
	// A handshake that has failed under one name may pass under another.
	if cause, ok := errors.AsType[*channel.PeerError](err); superseded || !s.opened && ok && cause.Heard {
		err = nil
	}
	release(s.cert.takeWaiting(func(o *operation) bool {
		_, isReceive := o.request.(*receive)
		return !isReceive || !s.opened // Otherwise its message may have arrived.
	}), err)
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

// recheckReceives keeps the receives that are posted for s's address from its
// messages until it has proved their names.
func (s *session) recheckReceives() {
	if !s.cert.isRequired() {
		return
	}
	for _, r := range s.e.receivesNaming(s.peer) {
		if r.state == posted && r.address == s.address && !s.hasProved(r.name) {
			r.unpost()
			r.matchOrPost()
		}
	}
}
