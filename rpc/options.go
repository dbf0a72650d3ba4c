package rpc

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// An Option changes one of a node's limits.
type Option func(*limits)

type limits struct {
	handlers     int
	callsPerPeer int
	request      int
	reply        int
	runningBytes int
}

// mostCallsPerPeer is the highest MaxCallsPerPeer. It leaves most of a session's
// streams for refusals, and for replies whose acks are on their way.
const mostCallsPerPeer = 16384

// longestMessage bounds every limit on a message, since a buffer is made of the length that a peer announces.
const longestMessage = min(math.MaxUint32, math.MaxInt)

// MaxHandlers bounds the handlers that run at once, for all peers together.
// Further calls fail with ErrBusy. The default is 4096.
func MaxHandlers(n int) Option { return func(l *limits) { l.handlers = n } }

// MaxCallsPerPeer bounds the calls in progress with one peer, in each direction.
// The node's own further calls wait their turn, and the peer's fail with
// ErrBusy. The default is 1024, and the most is 16384.
func MaxCallsPerPeer(n int) Option { return func(l *limits) { l.callsPerPeer = n } }

// MaxRequest bounds the bytes of a request that the node serves, and of each message of a
// stream. A larger one fails with ErrTooLarge. The default is 16 MiB.
func MaxRequest(n int) Option { return func(l *limits) { l.request = min(n, longestMessage) } }

// MaxRunningBytes bounds the bytes of the requests of over 16 KiB whose handlers run at
// once. A further one fails with ErrBusy, unless it is the only one. The default is 256 MiB.
func MaxRunningBytes(n int) Option { return func(l *limits) { l.runningBytes = n } }

// MaxReply bounds the bytes of a reply to the node's own calls, and of each message of
// a stream. A larger one fails its call with ErrTooLarge. The default is 64 MiB.
func MaxReply(n int) Option { return func(l *limits) { l.reply = n } }

func newLimits(options []Option) (limits, error) {
	l := limits{handlers: 4096, callsPerPeer: 1024, request: 16 << 20, reply: 64 << 20, runningBytes: 256 << 20}
	for _, apply := range options {
		if apply == nil {
			return l, errors.New("an option is nil")
		}
		apply(&l)
	}
	if l.callsPerPeer > mostCallsPerPeer {
		return l, fmt.Errorf("MaxCallsPerPeer is %d, and must be at most %d", l.callsPerPeer, mostCallsPerPeer)
	}
	return l, cmp.Or(
		atLeast(1, "MaxHandlers", l.handlers), atLeast(1, "MaxCallsPerPeer", l.callsPerPeer),
		atLeast(0, "MaxRequest", l.request), atLeast(0, "MaxRunningBytes", l.runningBytes), atLeast(0, "MaxReply", l.reply))
}

func atLeast(least int, name string, value int) error {
	if value < least {
		return fmt.Errorf("%s is %d, and must be at least %d", name, value, least)
	}
	return nil
}
