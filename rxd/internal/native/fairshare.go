package native

import "github.com/udpfab/udpfab/rxd/internal/native/unit"

// A fairShare gives equal numbers of bytes to those of a few queues that have
// work. A queue that has been idle goes first, but has saved up no more than
// the others' last turn, so sparse work is prompt and nothing starves.
// Its owner adds to it the bytes that each queue takes.
type fairShare [maxFairQueues]unit.Bytes

const maxFairQueues = 5

// A queueSet says which queues have work.
type queueSet [maxFairQueues]bool

// next returns the queue whose turn it is, and false if none is ready. Among
// equals, the lowest index wins.
func (f *fairShare) next(ready *queueSet) (queue int, ok bool) {
	for i, isReady := range ready {
		if isReady && (!ok || f[i] < f[queue]) {
			queue, ok = i, true
		}
	}
	return queue, ok
}

// beginTurn keeps the queues that are passed over, having no work, from falling
// behind the one whose turn it is.
func (f *fairShare) beginTurn(queue int) {
	for i := range f {
		f[i] = max(f[i], f[queue])
	}
}
