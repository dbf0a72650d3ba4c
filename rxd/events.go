package rxd

import "sync"

// An eventQueue calls Config.OnPeer outside the endpoint's lock.
type eventQueue struct {
	onPeer func(PeerEvent) // may be nil

	mu     sync.Mutex
	events []PeerEvent // The first is being told, if there is any.
}

func (q *eventQueue) emit(event PeerEvent) {
	if q.onPeer == nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.events = append(q.events, event)
	if len(q.events) == 1 {
		go q.run()
	}
}

func (q *eventQueue) run() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; len(q.events) > 0; q.events = q.events[1:] {
		event := q.events[0]
		q.mu.Unlock()
		q.onPeer(event)
		q.mu.Lock()
	}
	q.events = nil
}

// backlog returns the events beyond a few. They count against MaxPeers so that
// peers cannot grow it without bound while OnPeer is slow.
func (q *eventQueue) backlog() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return max(0, len(q.events)-1024)
}
