package main

import (
	"context"
	"encoding/binary"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// A ring is one rank's view of a circle of size ranks: its number and its neighbours.
type ring struct {
	ep          *rxd.Endpoint
	rank, size  int
	left, right av.Addr
}

// allReduce replaces v, at every rank, with the sum of all their vectors. The
// vector is cut into one part for each rank. Each part goes round the ring once
// to be summed, and once more so that every rank has the sum.
func (r *ring) allReduce(ctx context.Context, v []float64) error {
	part := func(step int) []float64 {
		i := (r.rank + 2*r.size - step) % r.size
		return v[i*len(v)/r.size : (i+1)*len(v)/r.size]
	}
	var sent cq.Counter
	steps := 2 * (r.size - 1)
	for step := range steps {
		// Post does not wait, so every rank goes on to its receive. With Send
		// they would all wait for one another once the parts are large.
		out, _ := binary.Append(nil, binary.LittleEndian, part(step))
		if _, err := r.ep.Post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Silent, Counter: &sent, Peer: r.right, Buf: out}); err != nil {
			return err
		}
		in, err := r.ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: r.left})
		if err != nil {
			return err
		}
		mine := part(step + 1)
		theirs := make([]float64, len(mine))
		if _, err := binary.Decode(in.Buf, binary.LittleEndian, theirs); err != nil {
			return err
		}
		if step >= steps/2 {
			// On the second lap theirs is the finished sum, so it replaces mine.
			clear(mine)
		}
		for i, x := range theirs {
			mine[i] += x
		}
	}
	return sent.Wait(ctx, uint64(steps))
}
