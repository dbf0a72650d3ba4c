package pcap

import (
	"net/netip"
	"slices"
	"time"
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
	partials  []*partial // oldest first
	abandoned uint64
	done      [8]fragmentKey // the latest to be completed
}

// incomplete returns how many datagrams have lacked fragments so far.
func (r *reassembler) incomplete() uint64 {
	n := r.abandoned
	for _, d := range r.partials {
		if !d.echo {
			n++
		}
	}
	return n
}

type fragmentKey struct {
	id       uint32
	protocol uint8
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
	offset, length int
	data           []byte
}

// add takes a fragment. If that completes a datagram, it makes p the whole
// and reports true.
func (r *reassembler) add(p *ipPacket, at Point, now time.Time) bool {
	if p.length == 0 || p.offset+p.length > maxDatagram {
		return false
	}
	for len(r.partials) > 0 && (len(r.partials) == maxPartials || now.Sub(r.partials[0].began) > fragmentLife) {
		if !r.partials[0].echo {
			r.abandoned++
		}
		r.partials = slices.Delete(r.partials, 0, 1)
	}
	key := fragmentKey{p.id, p.protocol, at, p.src, p.dst}
	i := slices.IndexFunc(r.partials, func(d *partial) bool { return d.key == key })
	if i < 0 {
		i = len(r.partials)
		r.partials = append(r.partials, &partial{key: key, began: now, echo: slices.Contains(r.done[:], key)})
	}
	d := r.partials[i]
	d.insert(p)
	if d.length == 0 || d.have != d.length {
		return false
	}
	r.partials = slices.Delete(r.partials, i, i+1)
	copy(r.done[1:], r.done[:])
	r.done[0] = key
	p.data, p.length = make([]byte, 0, d.length), d.length
	for _, c := range d.pieces {
		if c.offset != len(p.data) { // the snap length cut the one before
			break
		}
		p.data = append(p.data, c.data...)
	}
	return true
}

// insert ignores a fragment that overlaps or contradicts the others.
func (d *partial) insert(p *ipPacket) {
	end := p.offset + p.length
	i, _ := slices.BinarySearchFunc(d.pieces, p.offset, func(c piece, offset int) int { return c.offset - offset })
	switch {
	case len(d.pieces) == maxFragments, d.length != 0 && end > d.length:
	case i > 0 && d.pieces[i-1].offset+d.pieces[i-1].length > p.offset:
	case i < len(d.pieces) && (d.pieces[i].offset < end || !p.more):
	default:
		d.pieces = slices.Insert(d.pieces, i, piece{p.offset, p.length, slices.Clone(p.data)})
		d.have += p.length
		if !p.more {
			d.length = end
		}
	}
}
