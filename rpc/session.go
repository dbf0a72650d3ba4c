package rpc

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/rxd"
)

// A Session is the endpoint's session that carries a call. It is to calls what a
// connection is to HTTP's requests, and a program may use it as a key for what they share.
type Session struct {
	node   *Node
	inner  session.Session
	engine session.Engine
	crew   *crew
	ctx    context.Context
	end    context.CancelCauseFunc

	// The engine's lock guards the rest, and every call of the session.

	watching bool // endOverdue is due

	unanswered int                  // our calls that have no outcome yet
	started    int                  // our calls that the peer may still hold
	waiting    container.List[call] // our calls beyond MaxCallsPerPeer

	serving  int                    // the peer's calls, until they are answered
	replying int                    // and from then until the peer has the answer
	buffered int                    // bytes of its long messages that are arriving, or are kept for a reply
	uploads  container.List[served] // its calls that wait for buffered to fall
}

// Addrs returns our address as the peer uses it, and the peer's.
func (s *Session) Addrs() (local, remote netip.AddrPort) {
	s.engine.Lock()
	defer s.engine.Unlock()
	return s.inner.Addrs()
}

// TLS is as Request.TLS, for either side.
func (s *Session) TLS() *tls.ConnectionState {
	s.engine.Lock()
	defer s.engine.Unlock()
	return s.inner.TLS()
}

// Context returns a context that ends with the session, and has the reason as its cause.
func (s *Session) Context() context.Context { return s.ctx }

// attach is the Attach of the node's layer.
func (n *Node) attach(inner session.Session) mux.Acceptor {
	s := &Session{node: n, inner: inner, engine: inner.Engine()}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	shared, _ := n.crews.LoadOrStore(s.engine, &crew{engine: s.engine, life: n.life})
	s.crew = shared.(*crew)
	return (*sessionEvents)(s)
}

func sessionOf(s session.Session) *Session { return (*Session)(s.Streams().Acceptor.(*sessionEvents)) }

// sessionEvents is a Session as its streams see it.
type sessionEvents Session

// Ended implements mux.Watcher. The calls that have streams hear of it through those.
func (ev *sessionEvents) Ended(err error) {
	s := (*Session)(ev)
	for c := s.waiting.First(); c != nil; c = s.waiting.First() {
		c.fail(err)
	}
	s.end(err)
}

// patience is how long, at least, an impatient call waits to leave.
const patience = 500 * time.Millisecond

// endOverdue fails the impatient calls that have not left in time. One timer for the session spares each call its own.
func (s *Session) endOverdue() {
	s.engine.Lock()
	defer s.engine.Unlock()
	calls := slices.Collect(s.waiting.All)
	for stream := range s.inner.Streams().All {
		if c, ok := stream.Owner.(*call); ok {
			calls = append(calls, c)
		}
	}
	s.watching = false
	for _, c := range calls {
		switch {
		case c.ended || !c.impatient || !c.isUnseen():
		case s.engine.Now().Sub(c.began) > patience:
			c.end(notSent(fmt.Errorf("%w: the request could not leave in %v", rxd.ErrUnreachable, patience)))
		default:
			s.watch()
		}
	}
}

// watch sees to it that endOverdue is due.
func (s *Session) watch() {
	if !s.watching {
		s.watching = true
		time.AfterFunc(patience, s.endOverdue)
	}
}
