package pcap

// maxSteps allows for a mirror of a tunnel in a tunnel, and an ICMP error in that.
const maxSteps = 48

// A walk takes the headers off a frame one at a time, and fills in a Datagram.
type walk struct {
	r      *Reader
	d      *Datagram
	data   []byte // what was captured of the rest of the frame
	length int    // of the rest of the frame, as it was sent

	short bool   // a header is damaged, or not all there
	other string // what the frame holds instead of UDP
	found bool   // the rest of the frame is a datagram's payload
}

// A step consumes one header and returns the step for the next, or nil at the
// end. It need not check lengths: whatever it makes of a short header is ignored.
type step func(*walk) step

// run reports whether a frame holds a datagram, and otherwise counts what it does hold.
func (w *walk) run(fr *frame) bool {
	next := w.link(fr)
	for i := 0; next != nil && !w.short; i++ {
		next = next(w)
		if i == maxSteps {
			next = w.skip("tunnels nested too deeply")
		}
	}
	switch {
	case w.short && fr.length > len(fr.data):
		w.r.Headless++
	case w.found:
		w.d.Data, w.d.Len = w.data, w.length
	case w.d.ICMP != nil:
		w.r.Skipped.Add(OtherICMP)
	case w.short:
		w.r.Skipped.Add("damaged headers")
	case w.other != "":
		w.r.Skipped.Add(w.other)
	}
	return w.found
}

// take consumes n bytes and returns them. If they are not all there, it returns
// enough zeros for any fixed header.
func (w *walk) take(n int) []byte {
	if n < 0 || n > len(w.data) {
		w.short = true
		return make([]byte, ip6HeaderLen)
	}
	b := w.data[:n]
	w.data, w.length = w.data[n:], w.length-n
	return b
}

// limit leaves out what follows the next n bytes, such as Ethernet's padding.
func (w *walk) limit(n int) {
	w.short = w.short || n < 0
	w.data, w.length = w.data[:min(max(n, 0), len(w.data))], n
}

// skip ends a walk that has met something other than UDP.
func (w *walk) skip(what string) step {
	w.other = what
	return nil
}

// note makes v part of the point at which the frame was seen.
func (w *walk) note(v uint32) { w.d.Place.Point = w.d.Place.Point.with(v) }
