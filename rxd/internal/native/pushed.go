package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A large message is pushed if its bytes go in the request lane without waiting
// for a Grant. Like one that is announced, it ends only when a receive has taken
// it, and until then its sender can withdraw it. Pushing saves a round trip, and
// costs a copy of the bytes that arrive before their receive is posted.

// pushWindows bounds the round trips for which a pushed message holds up the lane.
const pushWindows = 4

// isWorthPushing reports whether the path would be idle while a large message waited for its Grant.
func (in *initiator) isWorthPushing(op *channel.Op) bool {
	c := in.conn
	isAlone := len(in.awaited) == 0 && in.queue.n == 1
	return isAlone && !op.IsUnordered() && c.ch.EagerLimit == wire.MaxEager &&
		op.Len > wire.MaxEager && op.Len <= uint64(min(wire.MaxPushed, pushWindows*c.paths.window()))
}

// startPushed pushes a message if the peer has room for it, and reports whether it did.
// It leaves the peer's reserved share to the small messages, which are promised that.
func (in *initiator) startPushed(op *channel.Op) bool {
	credit := &in.conn.sendCredit
	if costOf(op) > credit.left()-baseCredit {
		if !credit.tight {
			in.askForCredit() // The next such message may then fit.
		}
		return false
	}
	credit.spend(costOf(op))
	header := op.Op
	header.Flags |= wire.Confirm
	in.push(&header, op, 0, op.Len)
	op.State = pushed
	in.await(op, 0)
	return true
}
