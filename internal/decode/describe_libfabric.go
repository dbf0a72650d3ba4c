package decode

import (
	"math/bits"

	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// libfabric describes a packet of length bytes.
func (d description) libfabric(f *fiwire.Packet, length int) {
	if f.IsProbe() {
		d.field("kind", "probe", " %s")
		d.field("peer", f.Peer, " peer=%d")
		return
	}
	d.field("kind", f.Type.String(), " %s")
	switch f.Type {
	case fiwire.TypeRTS:
		d.field("rts_addr", f.RTSAddr, " id=%d")
		d.field("source", f.Source, " source=%v")
	case fiwire.TypeCTS:
		d.field("rts_addr", f.RTSAddr, " for=%d")
		d.field("cts_addr", f.CTSAddr, " id=%d")
	case fiwire.TypeAck:
		d.field("peer", f.Peer, " peer=%d")
		d.field("seq", f.Seq, " next=%d")
		d.field("window", f.Window, " window=%d")
		d.report(f.Payload)
	default:
		d.sequenced(f, length)
	}
}

var stateNames = [...]string{
	fiwire.Ready: "ready", fiwire.Busy: "busy", fiwire.Refused: "refused", fiwire.Closed: "closed", fiwire.Unknown: "unknown session",
}

// report describes an ack's trailer, if it has one: how many packets its sender
// holds out of order, and its state.
func (d description) report(trailer []byte) {
	var r fiwire.Report
	if len(trailer) == 0 || r.Parse(trailer) != nil {
		return
	}
	held, state := 0, stateNames[r.State]
	for _, c := range r.Held {
		held += bits.OnesCount8(c)
	}
	if r.State == fiwire.Refused {
		state += " (" + r.Status.String() + ")"
	}
	d.field("held", held, " held=%d")
	d.field("state", state, " %s")
}

func (d description) sequenced(f *fiwire.Packet, length int) {
	size := uint64(max(length-f.HeaderLen(), 0))
	d.field("peer", f.Peer, " peer=%d")
	d.field("seq", f.Seq, " #%d")
	if !f.Type.IsOp() {
		d.field("tx_id", f.TxID, " tx=%d")
		d.field("seg_no", f.SegNo, " segment=%d")
		d.field("len", size, " len=%d")
		startsResult := f.Type == fiwire.TypeDataRead && f.SegNo == 0
		d.shownIf(startsResult).payload(f.Payload, size)
		return
	}
	d.field("len", f.Len(length), " len=%d")
	if f.Flags&fiwire.Inline == 0 {
		d.field("tx_id", f.TxID, " tx=%d")
		d.field("num_segs", f.NumSegs, " segments=%d")
	}
	if f.Flags&fiwire.HasTag != 0 {
		d.field("tag", hex64(f.Tag), " tag=%#x")
	}
	if f.Flags&fiwire.HasData != 0 {
		d.field("data", hex64(f.Data), " data=%#x")
	}
	if f.Type.IsAtomic() {
		d.atomic(f.Datatype, f.AtomicOp)
	}
	d.spans(f.Targets[:f.NumTargets])
	d.payload(f.Payload, size)
}
