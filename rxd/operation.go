package rxd

import (
	"cmp"
	"slices"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/container"
)

// A request is an accepted operation that does not take the express path. It is
// an *outbound or a *receive.
type request interface {
	// start sets it going.
	start()
	// cancel ends it with err while it is pending, and frees its buffers.
	cancel(err error)
}

// An operation is what every request has: how it is named, whom it is for, and
// who hears of its end.
type operation struct {
	e       *Endpoint
	pending bool
	listed  bool // it is in operationTable.recent
	flags   Flags
	id      uint64
	serial  uint64 // grows from one accepted operation to the next
	handle  av.Addr
	context any
	counter *cq.Counter
	waiter  *waiter  // set by Do, which takes the entry
	trigger *trigger // set while it waits for a counter
	destination

	inByID  container.Entry[operation]
	request // the one that embeds it
}

// An operationTable owns every request ever made, which is at most as many as
// were pending at once.
//
// Most programs never cancel, so accepting an operation does not index its ID.
// Instead Cancel indexes those accepted since it last ran, each of them once.
type operationTable struct {
	all       []*operation
	outbounds container.Pool[outbound]
	receives  container.Pool[receive]

	serial uint64
	recent []*operation // may hold some that have ended since
	byID   container.Index[operation]
	steps  int // operations that Cancel has looked at, by which tests measure work
}

func (e *Endpoint) newOutbound(id uint64) *outbound {
	o := e.operations.outbounds.Get()
	o.op.Owner = o
	o.begin(e, o, id)
	return o
}

func (e *Endpoint) newReceive(id uint64) *receive {
	r := e.operations.receives.Get()
	r.begin(e, r, id)
	return r
}

// begin makes o, which r embeds, a pending operation of e.
func (o *operation) begin(e *Endpoint, r request, id uint64) {
	t := &e.operations
	if o.e == nil { // It has just been made.
		o.e, o.request = e, r
		t.all = append(t.all, o)
	}
	t.serial++
	o.pending, o.id, o.serial = true, id, t.serial
	if !o.listed {
		o.listed = true
		t.recent = append(t.recent, o)
	}
}

// oldestWithID returns the oldest pending operation that was posted with an ID, or nil.
func (t *operationTable) oldestWithID(id uint64) *operation {
	// In this order each goes to the end of its list, however many share an ID.
	slices.SortFunc(t.recent, func(a, b *operation) int { return cmp.Compare(a.serial, b.serial) })
	for _, o := range t.recent {
		o.listed = false
		if o.pending && o.waiter == nil {
			t.byID.Insert(o.id, &o.inByID, o, o.serial)
		}
	}
	t.steps += len(t.recent) + 1
	t.recent = t.recent[:0]
	if oldest := t.byID.First(id); oldest != nil {
		return oldest.Element
	}
	return nil
}
