package rxd

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/udpx"
)

// A group is what the contexts of a scalable endpoint share.
type group struct {
	regions  regionTable
	contexts []atomic.Pointer[Endpoint]

	mu      sync.Mutex
	open    int
	retired []*udpx.Endpoint
}

func (g *group) add(e *Endpoint) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open++
	g.contexts[e.context].Store(e)
	e.front.ledger.engines.Store(e, nil)
	if !e.simulated {
		process.engines.Store(e, nil)
	}
}

// retireLink takes the link of a context that has closed, and closes them all with
// the last. The kernel steers by a socket's place among those on the port, so
// closing one sooner would send another context's packets astray.
func (g *group) retireLink(l *udpx.Endpoint) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.retired = append(g.retired, l)
	if len(g.retired) < g.open {
		return nil
	}
	for _, l := range g.retired {
		err = errors.Join(err, l.Close())
	}
	return err
}
