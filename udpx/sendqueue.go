package udpx

import (
	"fmt"

	"github.com/udpfab/udpfab/internal/frame"
)

const (
	// sendArena holds a large burst and still fits a core's cache.
	sendArena = 384 << 10
	maxTrains = 256
	// Every kernel with GSO takes maxSegments in one train, but older ones
	// count the IP and UDP headers as payload (udp_send_skb).
	maxSegments = 64
	maxHeaders  = 40 + 8
)

// A queuedTrain is a committed train, or what is left of it.
type queuedTrain struct {
	route Route
	data  []byte
	size  int
	token uint64
	ecn   ECN

	admitted bool  // by the neighbourGate
	split    bool  // the kernel would not take it in one piece
	refused  error // why, until it is known whose fault that was
}

// A sendQueue is the sending half that both socket links share. It fills its
// arena from the start again whenever it has drained, which keeps the memory
// in use small and warm.
type sendQueue struct {
	arena  []byte
	used   int
	trains []queuedTrain
	head   int // trains[:head] have been sent or have failed

	route Route // of the last reservation
	size  int
	stats *LinkStats // as in socketConfig
}

func (q *sendQueue) Reserve(r *Route, size int) []byte {
	room := min(len(q.arena)-q.used, maxDatagram)
	if size > room || size < 1 || len(q.trains) == maxTrains {
		return nil
	}
	q.route, q.size = *r, size
	end := q.used + min(room, maxSegments*size-maxHeaders)/size*size
	return q.arena[q.used:end:end]
}

func (q *sendQueue) Commit(t Train) {
	data := q.arena[q.used : q.used+t.Len]
	q.trains = append(q.trains, queuedTrain{route: q.route, data: data, size: q.size, token: t.Token, ecn: t.ECN & CE})
	q.used = min(q.used+(t.Len+63)&^63, len(q.arena)) // the next starts on a cache line
}

func (q *sendQueue) pending() bool { return q.head < len(q.trains) }

// sent records that the first n bytes of the oldest train have left.
func (q *sendQueue) sent(n int) {
	t := &q.trains[q.head]
	q.stats.TxPackets += frame.Datagrams(n, t.size)
	q.stats.TxBytes += uint64(n)
	t.data = t.data[n:]
	if len(t.data) == 0 {
		q.pop()
	}
}

// fail gives up what is left of the oldest train.
func (q *sendQueue) fail(err error, failed func(Failure)) {
	t := q.trains[q.head]
	q.stats.TxErrors += frame.Datagrams(len(t.data), t.size)
	q.pop()
	if failed != nil {
		failed(Failure{Route: t.route, Token: t.token, Err: fmt.Errorf("send to %v: %w", t.route.Peer, err)})
	}
}

func (q *sendQueue) pop() {
	q.head++
	if q.head == len(q.trains) {
		q.trains, q.head, q.used = q.trains[:0], 0, 0
	}
}

// release drops the queue, so that Reserve finds no room from now on.
func (q *sendQueue) release() { *q = sendQueue{stats: q.stats} }
