package rpc

import (
	"cmp"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// A method has one of the two kinds of handler.
type method struct {
	name      string
	counted   observe.Method
	single    Handler
	streaming StreamHandler
}

// noMethod is that of a call for which no handler has been found.
var noMethod = &method{counted: observe.OtherMethod}

// others is the key of what HandleOthers has given. It is too long for a method's name.
var others = strings.Repeat("*", callwire.MaxMethod+1)

// Handle makes h serve a method from now on, in place of any earlier handler.
// It panics if h is nil or the name is longer than 255 bytes.
func (n *Node) Handle(name string, h Handler) { n.add(name, &method{name: name, single: h}) }

// HandleStream is Handle for a method whose calls have any number of messages in each direction.
func (n *Node) HandleStream(name string, h StreamHandler) {
	n.add(name, &method{name: name, streaming: h})
}

// HandleOthers makes h serve every method that has no handler of its own. It panics if h is nil.
func (n *Node) HandleOthers(h StreamHandler) {
	n.add(others, &method{streaming: h, counted: observe.OtherMethod})
}

func longMethodError(name string) error {
	return fmt.Errorf("the method's name has %d bytes, and at most %d are possible", len(name), callwire.MaxMethod)
}

// A node is taken to be starting, and a call for a method that it lacks waits, until its
// handlers have not changed for a while. It has longer to get its first.
const (
	firstHandlerWait = 10 * time.Second
	nextHandlerWait  = 500 * time.Millisecond
	// lookAgainAfter is how often such a call looks for its handler.
	lookAgainAfter = 5 * time.Millisecond
)

func (n *Node) add(key string, m *method) {
	switch {
	case m.single == nil && m.streaming == nil:
		panic(fmt.Sprintf("rpc: the handler of method %q is nil", m.name))
	case len(m.name) > callwire.MaxMethod:
		panic(fmt.Sprintf("rpc: %v", longMethodError(m.name)))
	case key != others: // Only a name that the server has chosen becomes a label of its metrics.
		m.counted = observe.MethodOf(observe.Server, m.name)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.methods) == 0 || time.Now().Before(n.startedBy) {
		n.startedBy = time.Now().Add(nextHandlerWait)
	}
	n.methods[key] = m
	n.snapshot.Store(nil)
}

// find returns the method that serves a name. It takes a lock only after a change.
func (n *Node) find(name []byte) *method {
	methods := n.snapshot.Load()
	if methods == nil {
		n.mu.Lock()
		methods = new(maps.Clone(n.methods))
		n.snapshot.Store(methods)
		n.mu.Unlock()
	}
	if m := (*methods)[string(name)]; m != nil {
		return m
	}
	return cmp.Or((*methods)[others], noMethod)
}

// awaitHandler has the call routed again soon, if the node is starting. Once the node has some
// handlers, the call keeps half of its time to be refused in.
func (s *served) awaitHandler() error {
	n, e := s.session.node, s.session.engine
	n.mu.Lock()
	wait := time.Until(n.startedBy)
	if len(n.methods) > 0 && !s.ctx.deadline.IsZero() {
		wait = min(wait, (time.Until(s.ctx.deadline)-e.Now().Sub(s.began))/2)
	}
	n.mu.Unlock()
	switch {
	case n.draining.Load():
		s.abandon(wire.CloseDraining)
	case wait <= 0:
		return refusal{outcome: callwire.UnknownMethod}
	default:
		s.phase = lacksHandler
		time.AfterFunc(min(wait, lookAgainAfter), func() {
			e.Lock()
			defer e.Unlock()
			if s.phase == lacksHandler {
				s.refuse(s.route([]byte(s.request.Method)))
			}
		})
	}
	return nil
}
