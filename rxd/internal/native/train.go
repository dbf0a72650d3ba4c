package native

import (
	"github.com/udpfab/udpfab/rxd/internal/native/congestion"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A train is the packets that are being built side by side in the link's
// buffer. All but the last are mtu bytes long.
type train struct {
	buf  []byte
	mtu  int
	room unit.Bytes // what it may hold; its last packet may overshoot that

	allowed congestion.Allowance // for this train and those that follow at once
	acks    congestion.AckRate

	used, packets int
	anyFull       bool
}

// stopsAt reports whether the path can send no further train now, if this one holds so many bytes.
func (t *train) stopsAt(bytes int) bool { return t.allowed.Bytes-unit.Bytes(bytes) < t.allowed.Least }

// packetsBeforeStop returns how many more full packets it takes, without one at which the path stops.
func (t *train) packetsBeforeStop() int {
	packets := min(int(t.room)-t.used+t.mtu-1, len(t.buf)-t.used) / t.mtu
	if t.stopsAt(t.used + packets*t.mtu) {
		packets--
	}
	return packets
}

// takesPacketAt reports whether a packet may start at an offset of buf.
func (t *train) takesPacketAt(offset int) bool {
	return unit.Bytes(offset) < t.room && offset+t.mtu <= len(t.buf)
}

func (t *train) add(packets, bytes int, full bool) {
	t.packets += packets
	t.used += bytes
	t.anyFull = t.anyFull || full
}
