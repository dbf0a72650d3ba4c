package rxd

import (
	"sync"

	"github.com/udpfab/udpfab/internal/container"
)

// An eventQueue calls Config.OnPeer outside the endpoint's lock.
type eventQueue struct {
	onPeer func(PeerEvent) // may be nil

	mu      sync.Mutex
	events  container.Ring[PeerEvent]
	running bool
}

func (q *eventQueue) emit(event PeerEvent) {
	if q.onPeer == nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	*q.events.Push() = event
	if !q.running {
		q.running = true
		go q.run()
	}
}

func (q *eventQueue) run() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.events.Len() > 0 {
		event := *q.events.At(0)
		q.events.Pop()
		q.mu.Unlock()
		q.onPeer(event)
		q.mu.Lock()
	}
	q.events.Trim()
	q.running = false
}

// backlog returns the events beyond a few. They count against MaxPeers so that
// peers cannot grow it without bound while OnPeer is slow.
func (q *eventQueue) backlog() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return max(0, q.events.Len()-1024)
}
