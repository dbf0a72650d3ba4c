package udpx

import (
	"errors"
	"net/netip"
	"sync"
)

// A contextGroup is the contexts of one port that are confined to an interface.
//
// They cannot follow a new interface as a lone socket does, because binding to a
// device takes a socket out of the group that the kernel steers among. So the
// first to hear of it opens all of them again, in order, and each then changes over.
type contextGroup struct {
	key groupKey

	mu         sync.Mutex
	open       []bool
	successors []*socketLink // nil until the interface is made anew
}

type groupKey struct {
	network uint64
	iface   string
	addr    netip.AddrPort
}

// latestGroups lets a context find the group that context 0 began.
var latestGroups sync.Map // from groupKey to *contextGroup

// joinContexts leaves l without a group if context 0 is in another process.
func (l *socketLink) joinContexts() {
	key := groupKey{l.neighbours.network.ID(), l.driver.Interface, l.info.LocalAddr}
	if l.cfg.Context == 0 {
		latestGroups.Store(key, &contextGroup{key: key, open: make([]bool, l.cfg.Contexts)})
	}
	found, _ := latestGroups.Load(key)
	if g, ok := found.(*contextGroup); ok && len(g.open) == l.cfg.Contexts {
		g.mu.Lock()
		defer g.mu.Unlock()
		l.group, g.open[l.cfg.Context] = g, true
	}
}

// reopen opens the successors of all contexts, like l, unless that has been done.
func (g *contextGroup) reopen(l *socketLink) error {
	if g == nil {
		return errors.New("its contexts are in several processes")
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.successors != nil {
		return nil
	}
	var fresh []*socketLink
	err := l.neighbours.network.Do(func() error {
		cfg := l.cfg
		cfg.Addr = g.key.addr
		for cfg.Context = range g.open {
			s := &socketLink{driver: l.driver, cfg: cfg, freeBind: true}
			if err := s.open(); err != nil {
				return err
			}
			fresh = append(fresh, s)
		}
		return nil
	})
	for i, s := range fresh {
		if err != nil || !g.open[i] {
			_ = s.Close()
			fresh[i] = nil
		}
	}
	if err == nil {
		g.successors = fresh
	}
	return err
}

// leave takes a context out of the group, and returns its successor or nil.
func (g *contextGroup) leave(context int) (successor *socketLink) {
	if g == nil {
		return nil
	}
	latestGroups.CompareAndDelete(g.key, g)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open[context] = false
	if g.successors != nil {
		successor, g.successors[context] = g.successors[context], nil
	}
	return successor
}

// successor returns the socket that takes over after Recv has failed with errReopened.
func (l *socketLink) successor() (socket, error) {
	next := l.group.leave(l.cfg.Context)
	if next == nil {
		return nil, l.binding.err()
	}
	for group := range l.binding.groups {
		if err := next.JoinGroup(group, l.driver.Interface); err != nil {
			return nil, errors.Join(err, next.Close())
		}
	}
	return next, nil
}
