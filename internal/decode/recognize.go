package decode

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"strconv"

	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// recognize is like Recognize, but it also goes by the options and by what the
// two addresses have exchanged before, and counts what it rejects.
func (d *Decoder) recognize(g *pcap.Datagram) (w Wire) {
	if !d.opts.allow(g) {
		d.totals.Filtered++
		return ""
	}
	pair := [2]netip.AddrPort{g.Src, g.Dst}
	w, d.size = Recognize(g.Data, g.Len)
	if w != "" {
		d.known.Put(pair, w)
		return w
	}
	switch w, _ := d.known.Get(pair); {
	case g.ICMP != nil && w != "": // Many routers quote nothing after the UDP header.
		return w
	case g.ICMP != nil:
		d.file.Skipped.Add(pcap.OtherICMP)
	case len(g.Data) < min(g.Len, wire.HeaderLen) && (startsNative(g.Data) || g.Data[0] == fiwire.Version):
		d.file.Headless++
	case w == Native && len(g.Data) >= 2 && startsNative(g.Data):
		return w
	case w == Libfabric && len(g.Data) > 0 && g.Data[0] == fiwire.Version:
		d.size = LibfabricSize(g.Data, g.Len)
		return w
	default:
		d.totals.Other++
		d.file.Skipped.Add(otherTraffic(g))
	}
	return ""
}

// otherTraffic names a UDP datagram that is not rxd.
func otherTraffic(g *pcap.Datagram) string {
	const bareMagic = "rxdp" // starts each datagram of "rxdping --dgram", which tests a path without rxd
	const wireGuardData = "\x04\x00\x00\x00"
	const portIPsec = 4500
	switch src, dst := g.Src.Port(), g.Dst.Port(); {
	case bytes.HasPrefix(g.Data, []byte(bareMagic)):
		return "bare datagrams of rxdping --dgram, which do not use rxd"
	case bytes.HasPrefix(g.Data, []byte(wireGuardData)) && g.Len >= 32:
		return "WireGuard (encrypted; capture inside the tunnel)"
	case src == portIPsec || dst == portIPsec:
		return pcap.IPsec
	default:
		// A service's port is usually below the one that its client is given.
		return "UDP port " + strconv.Itoa(int(min(src, dst)))
	}
}

// Recognize returns the wire of a datagram or train of the given length, of
// which b was captured, and the size of its first packet. The wire is empty
// if it is neither.
func Recognize(b []byte, length int) (w Wire, size int) {
	var h wire.Header
	switch err := h.Parse(b); {
	case err == nil && h.Len < length && startsNative(b[min(h.Len, len(b)):]):
		return Native, h.Len
	case (err == nil || errors.Is(err, wire.ErrVersion)) && h.Len == length:
		return Native, h.Len
	}
	size = LibfabricSize(b, length)
	if fiwire.Recognize(b[:min(size, len(b))], size) {
		return Libfabric, size
	}
	return "", 0
}

// startsNative reports whether b, however little there is of it, agrees with the magic number.
func startsNative(b []byte) bool {
	return bytes.HasPrefix([]byte{wire.Magic0, wire.Magic1}, b[:min(2, len(b))])
}

// LibfabricSize returns the size of the packets in a train of the given
// length, of which b was captured. The format has no length field, so it looks
// for headers that continue the first one at even steps.
func LibfabricSize(b []byte, length int) int {
	if len(b) >= 2*fiwire.BaseLen && b[0] == fiwire.Version {
		peer, end := b[4:8], min(len(b), fiwire.MaxPacket+8)
		for from := fiwire.BaseLen + 4; from < end; {
			i := bytes.Index(b[from:end], peer)
			if i < 0 {
				break
			}
			if size := from + i - 4; isTrain(b, size) {
				return size
			}
			from += i + 1
		}
	}
	return min(length, fiwire.MaxPacket)
}

func isTrain(b []byte, size int) bool {
	if len(b) < size+fiwire.BaseLen {
		return false
	}
	prev := b
	for next := b[size:]; len(next) >= fiwire.BaseLen; next = next[min(size, len(next)):] {
		if next[0] != fiwire.Version || !bytes.Equal(next[4:8], b[4:8]) || !follows(prev, next, size) {
			return false
		}
		prev = next
	}
	return true
}

// follows reports whether the packet next could come after prev in a train.
func follows(prev, next []byte, size int) bool {
	a, b := fiwire.Type(prev[1]), fiwire.Type(next[1])
	from, to := binary.LittleEndian.Uint64(prev[8:]), binary.LittleEndian.Uint64(next[8:])
	if a.Sequenced() && b.Sequenced() && to == from+1 {
		return true
	}
	// A resend's number goes back by a window at most. That does not bind acks
	// and probes, whose numbers are not part of the sequence.
	if step := int64(to - from); a.Sequenced() && b.Sequenced() && from != fiwire.ProbeSeq && to != fiwire.ProbeSeq &&
		(step < -fiwire.Window || step > fiwire.Window) {
		return false
	}
	n := min(size, len(next))
	return fiwire.Recognize(prev[:size], size) && fiwire.Recognize(next[:n], n)
}

// successor returns the likeliest packet to follow f in a train.
func successor(f *fiwire.Packet) fiwire.Packet {
	next := fiwire.Packet{Type: f.Type, Peer: f.Peer, Seq: f.Seq + 1, TxID: f.TxID, SegNo: f.SegNo + 1}
	switch {
	case !f.Type.Sequenced():
		next = *f
	case f.Type.IsOp() && f.Flags&fiwire.Inline != 0:
		next.Flags, next.SegNo, next.NumTargets = f.Flags, 0, f.NumTargets
	case f.Type.IsOp():
		next.Type, next.SegNo = fiwire.TypeData, 0
	}
	return next
}
