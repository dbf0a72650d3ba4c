package rpc

import (
	"fmt"
	"maps"
	"time"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// A method has one of the two kinds of handler.
type method struct {
	name      string
	counted   observe.Method
	single    Handler
	streaming StreamHandler
}

// A methodTable has a node's handlers.
type methodTable struct {
	named map[string]*method
	other *method // may be nil
}

// Handle makes h serve a method from now on, in place of any earlier handler.
// It panics if h is nil or the name is longer than 255 bytes.
func (n *Node) Handle(name string, h Handler) { n.handle(&method{name: name, single: h}) }

// HandleStream is Handle for a method whose calls have any number of messages in each direction.
func (n *Node) HandleStream(name string, h StreamHandler) {
	n.handle(&method{name: name, streaming: h})
}

// HandleOthers makes h serve every method that has no handler of its own. It panics if h is nil.
func (n *Node) HandleOthers(h StreamHandler) {
	if h == nil {
		panic("rpc: the handler of other methods is nil")
	}
	n.changeMethods(func() { n.methods.other = &method{streaming: h} })
}

func (n *Node) handle(m *method) {
	if m.single == nil && m.streaming == nil {
		panic(fmt.Sprintf("rpc: the handler of method %q is nil", m.name))
	}
	if len(m.name) > callwire.MaxMethod {
		panic(fmt.Sprintf("rpc: %v", longMethodError(m.name)))
	}
	m.counted = observe.MethodOf(observe.Server, m.name)
	n.changeMethods(func() { n.methods.named[m.name] = m })
}

func longMethodError(name string) error {
	return fmt.Errorf("the method's name has %d bytes, and at most %d are possible", len(name), callwire.MaxMethod)
}

// A node is taken to be starting, and a call for a method that it lacks waits, until its
// handlers have not changed for a while. It has longer to get its first.
const (
	firstHandlerWait = 10 * time.Second
	nextHandlerWait  = 500 * time.Millisecond
)

func (n *Node) changeMethods(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	n.snapshot.Store(nil)
	if len(n.methods.named) <= 1 || time.Now().Before(n.startedBy) {
		n.startedBy = time.Now().Add(nextHandlerWait)
	}
	close(n.methodsChanged)
	n.methodsChanged = make(chan struct{})
}

// find returns the method that serves a name, or nil. It takes a lock only after a change.
func (n *Node) find(name []byte) *method {
	table := n.snapshot.Load()
	if table == nil {
		n.mu.Lock()
		table = &methodTable{named: maps.Clone(n.methods.named), other: n.methods.other}
		n.snapshot.Store(table)
		n.mu.Unlock()
	}
	if m := table.named[string(name)]; m != nil {
		return m
	}
	return table.other
}

// startingFor returns how much longer a call with a deadline, which may be zero, waits for
// its handler, and a channel that closes if that changes. Once the node has some handlers, the
// call keeps time enough to be refused.
func (n *Node) startingFor(deadline time.Time) (time.Duration, <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	wait := time.Until(n.startedBy)
	if len(n.methods.named) > 0 && !deadline.IsZero() {
		wait = min(wait, time.Until(deadline)/2)
	}
	return wait, n.methodsChanged
}

// awaitHandler runs on a goroutine of its own, for a call that has come while the node starts.
func (s *served) awaitHandler() {
	n, name := s.session.node, []byte(s.request.Method)
	for waiting := true; waiting; {
		wait, changed := n.startingFor(s.ctx.deadline)
		if n.find(name) != nil || n.draining.Load() {
			break
		}
		select {
		case <-changed:
		case <-time.After(wait):
			waiting = false
		case <-s.ctx.Done():
			waiting = false
		}
	}
	s.session.engine.Lock()
	defer s.session.engine.Unlock()
	if s.phase == lacksHandler {
		s.route(n.find(name))
		s.advance()
	}
}
