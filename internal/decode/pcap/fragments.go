package pcap

import (
	"net/netip"
	"slices"
	"time"

	"github.com/google/gopacket/layers"
)

const (
	maxPartials  = 256
	maxFragments = 256 // of one datagram
	maxDatagram  = 1 << 16

	// fragmentLife is short because a fast sender reuses IPv4's 16-bit ids
	// within seconds, and the remains of a lost datagram would spoil a new one.
	fragmentLife = time.Second
)

// A reassembler joins IP fragments, in bounded memory.
type reassembler struct {
	partials []*partial     // oldest first
	done     [8]fragmentKey // the latest to be completed
}

type fragmentKey struct {
	id       uint32
	protocol layers.IPProtocol
	point    Point
	src, dst netip.Addr
}

// A partial is a datagram that lacks fragments.
type partial struct {
	key    fragmentKey
	began  time.Time
	echo   bool    // it began with a duplicate fragment of a datagram that was completed
	pieces []piece // in order, and disjoint
	have   int     // the sum of their lengths
	length int     // zero until the last fragment is seen
}

type piece struct {
	offset, end int
	data        []byte
}

// reassemble takes the rest of the frame, which is a fragment. If that completes
// a datagram, it makes the whole the rest of the frame and reports true.
func (w *walk) reassemble(h *ipHeader) bool {
	r, now := &w.r.fragments, w.d.Time
	if w.length == 0 || h.offset+w.length > maxDatagram {
		return false
	}
	for len(r.partials) > 0 && (len(r.partials) == maxPartials || now.Sub(r.partials[0].began) > fragmentLife) {
		r.partials = slices.Delete(r.partials, 0, 1)
	}
	key := fragmentKey{h.id, h.protocol, w.d.Place.Point, h.src, h.dst}
	i := slices.IndexFunc(r.partials, func(d *partial) bool { return d.key == key })
	if i < 0 {
		i = len(r.partials)
		r.partials = append(r.partials, &partial{key: key, began: now, echo: slices.Contains(r.done[:], key)})
		if !r.partials[i].echo {
			w.r.Incomplete++
		}
	}
	d := r.partials[i]
	d.insert(piece{h.offset, h.offset + w.length, slices.Clone(w.data)}, !h.more)
	if d.length == 0 || d.have != d.length {
		return false
	}
	if !d.echo {
		w.r.Incomplete--
	}
	r.partials = slices.Delete(r.partials, i, i+1)
	copy(r.done[1:], r.done[:])
	r.done[0] = key
	w.data, w.length = make([]byte, 0, d.length), d.length
	for _, c := range d.pieces {
		if c.offset == len(w.data) { // or else the snap length cut one before
			w.data = append(w.data, c.data...)
		}
	}
	return true
}

// insert ignores a fragment that overlaps or contradicts the others.
func (d *partial) insert(p piece, last bool) {
	i, _ := slices.BinarySearchFunc(d.pieces, p.offset, func(c piece, offset int) int { return c.offset - offset })
	switch {
	case len(d.pieces) == maxFragments, d.length != 0 && p.end > d.length:
	case i > 0 && d.pieces[i-1].end > p.offset:
	case i < len(d.pieces) && (d.pieces[i].offset < p.end || last):
	default:
		d.pieces = slices.Insert(d.pieces, i, p)
		d.have += p.end - p.offset
		if last {
			d.length = p.end
		}
	}
}
