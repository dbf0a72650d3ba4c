package pcap

// A layer is a kind of header, or else the end of a walk.
type layer uint8

const (
	layerNone    layer = iota // the frame holds no datagram
	layerPayload              // the walk has found one
	layerEthernet
	layerIP
	layerUDP
	layerGRE
	layerICMP4
	layerICMP6
)

// maxLayers allows for a mirror of a tunnel in a tunnel, and an ICMP error in that.
const maxLayers = 24

// A walk takes the headers off a frame one at a time, and fills in a Datagram.
// Each of its steps consumes one header and returns the kind of the next.
type walk struct {
	r      *Reader
	d      *Datagram
	data   []byte // what was captured of the rest of the frame
	length int    // of the rest of the frame, as it was sent
	cut    bool   // by the snap length
}

// run reports whether the frame holds a datagram.
func (w *walk) run(next layer) bool {
	for range maxLayers {
		switch next {
		case layerNone:
			return false
		case layerPayload:
			w.d.Data, w.d.Len = w.data, w.length
			return true
		case layerEthernet:
			next = w.ethernet()
		case layerIP:
			next = w.ip()
		case layerUDP:
			next = w.udp()
		case layerGRE:
			next = w.gre()
		case layerICMP4, layerICMP6:
			next = w.icmp(next)
		}
	}
	w.skip(Named("tunnels nested too deeply"))
	return false
}

// past consumes a header of n bytes, and returns next if they were all there.
func (w *walk) past(n int, next layer) layer {
	if n > len(w.data) {
		return w.short()
	}
	w.data, w.length = w.data[n:], w.length-n
	return next
}

// short ends a walk that has run out of bytes inside a header.
func (w *walk) short() layer {
	if w.cut {
		w.r.stats.Headless++
		return layerNone
	}
	return w.skip(damagedHeaders)
}

var damagedHeaders = Named("damaged headers")

// skip ends a walk that has met something other than UDP.
func (w *walk) skip(t Traffic) layer {
	if w.d.ICMP != nil {
		t = OtherICMP
	}
	w.r.stats.Skipped.Add(t)
	return layerNone
}

// note makes v part of the point at which the frame was seen.
func (w *walk) note(v uint32) { w.d.Place.Point = w.d.Place.Point.with(v) }
