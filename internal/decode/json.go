package decode

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// An object is a JSON object that has only the fields that apply.
type object = map[string]any

// id spells a 64-bit value in hex, since many JSON readers round large numbers.
func id(v uint64) string { return fmt.Sprintf("0x%016x", v) }

// MarshalJSON returns an object of type "packet", with the wire's own fields
// under the wire's name, or else one of type "icmp".
func (p *Packet) MarshalJSON() ([]byte, error) {
	v := struct {
		Type      string         `json:"type"`
		File      int            `json:"file,omitempty"`
		Frame     int            `json:"frame"`
		Time      string         `json:"time"`
		Elapsed   float64        `json:"elapsed_s"`
		Src       netip.AddrPort `json:"src"`
		Dst       netip.AddrPort `json:"dst"`
		Wire      Wire           `json:"wire"`
		Len       int            `json:"len"`
		Marked    bool           `json:"ce,omitempty"`
		Cut       bool           `json:"cut,omitempty"`
		Inferred  bool           `json:"inferred,omitempty"`
		Error     string         `json:"error,omitempty"`
		Native    object         `json:"native,omitempty"`
		Libfabric object         `json:"libfabric,omitempty"`
		ICMP      object         `json:"icmp,omitempty"`
	}{
		Type: "packet", File: p.File, Frame: p.Frame, Time: p.Time.UTC().Format(time.RFC3339Nano), Elapsed: p.Elapsed.Seconds(),
		Src: p.Src, Dst: p.Dst, Wire: p.Wire, Len: p.Len, Marked: p.Marked, Cut: p.Cut, Inferred: p.Inferred,
	}
	switch e := p.ICMP; {
	case e != nil:
		v.Type = "icmp"
		v.ICMP = object{"from": e.From, "problem": e.Problem, "type": e.Type, "code": e.Code, "mtu": e.MTU, "tunnel": e.Tunnel}
	case p.Err != nil:
		v.Error = p.Err.Error()
	case p.Wire == Native:
		v.Native = p.Native.object()
	default:
		v.Libfabric = libfabricObject(&p.Libfabric, p.Len)
	}
	return json.Marshal(v)
}

func (n *NativePacket) object() object {
	o := object{"kind": n.Type.String(), "session": id(n.Session), "sealed": n.Sealed, "from_context": n.From, "to_context": n.To}
	switch n.Type {
	case wire.TypeData:
		o["number"], o["path"], o["opaque"] = n.Number, n.Path, n.Opaque
		if n.Version > 1 {
			o["ack_wait_us"], o["demand_bytes"] = n.AckWait.Duration().Microseconds(), n.Demand.Bytes()
		}
		if n.Sealed {
			o["key_phase"] = n.KeyPhase
		}
	case wire.TypeHello:
		o["id"], o["cookie"] = id(n.Number), n.Cookie
	case wire.TypeWelcome, wire.TypeReset:
		o["id"] = id(n.Number)
	case wire.TypeRefuse:
		o["reason"] = wire.Refusal(n.Number).String()
	}
	if q := &n.Params; n.HasParams {
		o["params"] = object{
			"features": q.Features, "lease_ms": q.Lease.Milliseconds(), "credit": q.Credit, "window": q.Window,
			"max_mtu": q.MaxMTU, "query": id(q.Query), "rails": append([]netip.AddrPort{}, q.Rails...),
			"paths": q.Paths, "port": q.Port, "service": q.Service.String(), "private": q.Private, "parent": id(q.Parent), "engines": q.Engines,
		}
		if q.Endpoint != 0 {
			o["endpoint"] = id(q.Endpoint)
		}
	}
	if a := &n.Frames.Ack; n.Frames.Has&wire.HasAck != 0 {
		ranges := make([][2]uint64, len(a.Ranges))
		for i, r := range a.Ranges {
			ranges[i] = [2]uint64{r.Lo, r.Hi - 1}
		}
		o["ack"] = object{"ranges": ranges, "hold_us": a.Hold.Microseconds(), "window": a.Window, "marked": a.Marked}
	}
	if names := n.plainFrames(); names != nil {
		o["frames"] = names
	}
	var chunks, segments, statuses []object
	for c := range n.Chunks {
		chunks = append(chunks, n.chunkObject(c))
	}
	for i := range n.Frames.Segments {
		segments = append(segments, segmentObject(&n.Frames.Segments[i]))
	}
	for i := range n.Frames.Statuses {
		statuses = append(statuses, statusObject(&n.Frames.Statuses[i]))
	}
	for key, list := range map[string][]object{"chunks": chunks, "segments": segments, "statuses": statuses} {
		if list != nil {
			o[key], o["resend"] = list, n.Resend()
		}
	}
	if n.Frames.Has&wire.HasUnseen != 0 {
		o["unseen_from"] = n.Frames.Unseen
	}
	return o
}

func (n *NativePacket) chunkObject(c *wire.Chunk) object {
	o := object{"stream": c.Stream.String(), "resend": c.Resend, "offset": c.Offset, "len": c.Len}
	if c.Stream >= wire.MessageBody {
		o["id"] = c.ID
		return o
	}
	records := []object{}
	for i := range n.Records {
		if r := &n.Records[i]; r.Lane == c.Stream {
			records = append(records, r.object(r.payload(c)))
		}
	}
	o["records"] = records
	return o
}

func (r *Record) object(payload []byte) object {
	o := object{"kind": r.Kind.String(), "offset": r.Offset}
	switch r.Kind {
	case wire.Blocked:
	case wire.Credit:
		o["limit"], o["tight"] = r.Len, r.Flags&wire.Tight != 0
	case wire.Abort, wire.Vouch:
		o["id"] = r.ID
	case wire.Grant:
		o["id"], o["len"] = r.ID, r.Len
	case wire.Reply:
		o["id"], o["status"] = r.ID, r.Status.String()
	case wire.More:
		o["len"] = r.Payload
	default:
		o["len"] = r.Len
	}
	if r.Flags&wire.Tagged != 0 {
		o["tag"] = id(r.Tag)
	}
	if r.Flags&wire.HasData != 0 {
		o["data"] = id(r.Data)
	}
	if r.Flags&wire.Confirm != 0 {
		o["confirm"] = true
	}
	if r.IsUnordered() {
		o["unordered"] = true
	}
	if r.isAtomic() {
		o["atomic"] = atomicName(uint32(r.Datatype), uint32(r.AtomicOp))
	}
	addOperands(o, r.Spans, payload)
	return o
}

func addOperands(o object, spans []wire.Span, payload []byte) {
	var list []object
	for _, s := range spans {
		list = append(list, object{"key": id(s.Key), "offset": s.Offset, "len": s.Len})
	}
	if list != nil {
		o["spans"] = list
	}
	if len(payload) > 0 {
		o["payload_start"] = hex.EncodeToString(payload[:min(len(payload), shownBytes)])
	}
}

func libfabricObject(f *fiwire.Packet, length int) object {
	if f.IsProbe() {
		return object{"kind": "probe", "peer": f.Peer}
	}
	kind := f.Type.String()
	switch f.Type {
	case fiwire.TypeRTS:
		return object{"kind": kind, "rts_addr": f.RTSAddr, "source": f.Source}
	case fiwire.TypeCTS:
		return object{"kind": kind, "rts_addr": f.RTSAddr, "cts_addr": f.CTSAddr}
	}
	o := object{"kind": kind, "peer": f.Peer, "seq": f.Seq}
	switch f.Type {
	case fiwire.TypeAck:
		o["window"] = f.Window
		if state, held := describeReport(f); state != "" {
			o["state"], o["held"] = state, held
		}
		return o
	case fiwire.TypeData, fiwire.TypeDataRead:
		o["tx_id"], o["seg_no"], o["len"] = f.TxID, f.SegNo, max(length-fiwire.DataLen, 0)
	default:
		o["len"] = f.Len(length)
		if f.Flags&fiwire.Inline == 0 {
			o["tx_id"], o["num_segs"] = f.TxID, f.NumSegs
		}
	}
	if f.Flags&fiwire.HasTag != 0 {
		o["tag"] = id(f.Tag)
	}
	if f.Flags&fiwire.HasData != 0 {
		o["data"] = id(f.Data)
	}
	if f.Type.IsAtomic() {
		o["atomic"] = atomicName(f.Datatype, f.AtomicOp)
	}
	addOperands(o, f.Targets[:f.NumTargets], f.Payload)
	return o
}
