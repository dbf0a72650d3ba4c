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
	all           []*operation
	freeOutbounds []*outbound
	freeReceives  []*receive

	serial uint64
	recent []*operation // may hold some that have ended since
	byID   container.Index[operation]
	steps  int // operations that Cancel has looked at, by which tests measure work
}

func (t *operationTable) newOutbound(e *Endpoint, id uint64) (o *outbound) {
	if n := len(t.freeOutbounds) - 1; n >= 0 {
		o, t.freeOutbounds = t.freeOutbounds[n], t.freeOutbounds[:n]
	} else {
		o = new(outbound)
		o.op.Owner = o
		t.adopt(e, &o.operation, o)
	}
	t.begin(&o.operation, id)
	return o
}

func (t *operationTable) newReceive(e *Endpoint, id uint64) (r *receive) {
	if n := len(t.freeReceives) - 1; n >= 0 {
		r, t.freeReceives = t.freeReceives[n], t.freeReceives[:n]
	} else {
		r = new(receive)
		t.adopt(e, &r.operation, r)
	}
	t.begin(&r.operation, id)
	return r
}

func (t *operationTable) adopt(e *Endpoint, o *operation, r request) {
	o.e, o.request = e, r
	t.all = append(t.all, o)
}

func (t *operationTable) begin(o *operation, id uint64) {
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
