package decode

import (
	"math/bits"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

func (d description) native(n *NativePacket) {
	d.field("kind", n.Type.String(), " %s")
	namesSession := n.Type != wire.TypeHello && n.Type != wire.TypeReset && n.Type != wire.TypeTLS
	d.shownIf(namesSession).field("session", hex64(n.Session), " %016x")
	switch n.Type {
	case wire.TypeData:
		d.field("number", n.Number, " #%d")
		d.optional("path", n.Path, " path=%d")
		d.set("opaque", n.Opaque)
	case wire.TypeHello, wire.TypeWelcome:
		d.field("id", hex64(n.Number), " id=%016x")
	case wire.TypeRefuse:
		d.field("reason", wire.Refusal(n.Number).String(), ": %s")
	case wire.TypeReset:
		d.field("id", hex64(n.Number), " %016x")
	}
	d.set("from_context", n.From)
	d.set("to_context", n.To)
	d.shownIf(n.From != 0 || n.To != 0).text(" context=%d>%d", n.From, n.To)
	d.set("sealed", n.Sealed)
	d.shownIf(n.Sealed).text(" encrypted")
	d.shownIf(n.Sealed && n.KeyPhase).text(" phase=1")
	if n.Type == wire.TypeData && n.Sealed {
		d.set("key_phase", n.KeyPhase)
	}
	if n.Type == wire.TypeData && n.Version > 1 {
		d.optional("ack_wait_us", n.AckWait.Duration().Microseconds(), " wait=%dus")
		d.optional("demand_bytes", n.Demand.Bytes(), " demand=%d")
	}
	if n.Type == wire.TypeHello {
		d.flag("cookie", n.Cookie)
	}
	if n.HasParams {
		d.params(&n.Params)
	}
	d.frames(n)
}

func (d description) params(q *wire.Params) {
	p := d.child("params")
	p.set("features", q.Features)
	p.set("port", q.Port)
	p.field("credit", q.Credit, " credit=%d")
	p.field("window", q.Window, " window=%d")
	p.field("max_mtu", q.MaxMTU, " mtu=%d")
	p.set("lease_ms", q.Lease.Milliseconds())
	p.text(" lease=%v", q.Lease)
	p.optional("query", hex64(q.Query), " query=%016x")
	if q.Endpoint != 0 {
		d.field("endpoint", hex64(q.Endpoint), " endpoint=%016x")
	}
	p.shownIf(len(q.Rails) > 0).field("rails", append([]netip.AddrPort{}, q.Rails...), " rails=%v")
	p.optional("paths", q.Paths, " paths=%d")
	service := p.shownIf(q.Service != wire.NoService)
	service.field("service", q.Service.String(), " service=%s")
	service.field("engines", q.Engines, " engines=%d")
	p.flag("private", q.Private)
	p.optional("parent", hex64(q.Parent), " parent=%016x")
}

func (d description) frames(n *NativePacket) {
	f := &n.Frames
	if f.Has&wire.HasAck != 0 {
		d.child("ack").ack(&f.Ack)
	}
	var names []string
	plain := func(name string, present bool) {
		if present {
			d.text(" | %s", name)
			names = append(names, name)
			d.set("frames", names)
		}
	}
	plain("mtu-probe", n.Probe())
	plain("ping", f.Has&wire.HasPing != 0 && !n.Probe())
	plain("challenge", f.Has&wire.HasChallenge != 0)
	plain("response", f.Has&wire.HasResponse != 0)
	plain("goodbye", f.Has&wire.HasGoodbye != 0)
	plain("defer", f.Has&wire.HasDefer != 0)
	plain("detour-"+f.Detour.Kind.String(), f.Has&wire.HasDetour != 0)
	// A packet whose only frame of a stream was cut may be a resend or not.
	if (f.Has &^ wire.HasStreams).Chunks() || len(f.Segments)+len(f.Statuses) > 0 {
		d.set("resend", n.Resend)
	}
	for c := range n.Chunks {
		d.item("chunks").chunk(c, n.Records)
	}
	for i := range f.Segments {
		d.item("segments").segment(&f.Segments[i])
	}
	for i := range f.Statuses {
		d.item("statuses").status(&f.Statuses[i])
	}
	if f.Has&wire.HasUnseen != 0 {
		d.field("unseen_from", f.Unseen, " | unseen from stream %d")
	}
}

func (d description) ack(a *wire.Ack) {
	d.text(" | ack")
	ranges := make([][2]uint64, len(a.Ranges))
	for i, r := range a.Ranges {
		ranges[i] = [2]uint64{r.Lo, r.Hi - 1}
		d.shownIf(i < shownItems).text(" %d", r.Lo)
		d.shownIf(i < shownItems && r.Hi-r.Lo > 1).text("-%d", r.Hi-1)
	}
	d.shownIf(len(ranges) > shownItems).text(" and %d more", len(ranges)-shownItems)
	d.set("ranges", ranges)
	d.set("window", a.Window)
	d.field("hold_us", a.Hold.Microseconds(), " hold=%dus")
	d.optional("marked", a.Marked, " marked=%d")
}

// carrier starts the description of a chunk or a segment.
func (d description) carrier(resend bool) {
	d.text(" |")
	d.shownIf(resend).text(" RESEND")
	d.set("resend", resend)
}

// chunk describes a chunk, and those of a packet's records that start in it.
func (d description) chunk(c *wire.Chunk, records []Record) {
	d.carrier(c.Resend)
	d.field("stream", c.Stream.String(), " %s")
	d = d.shownIf(c.Len > 0) // or else the snap length cut the rest of its header
	if c.Stream >= wire.MessageBody {
		d.field("id", c.ID, " id=%d")
	} else {
		d.set("records", []object{})
	}
	d.field("offset", c.Offset, " @%d")
	d.field("len", c.Len, "+%d")
	count := 0
	for i := range records {
		if r := &records[i]; r.Lane == c.Stream {
			count++
			if count <= shownItems || d.object != nil {
				d.shownIf(count == 1).text(":")
				d.shownIf(count > 1).text(",")
				d.item("records").record(r, c.Data[r.Offset-c.Offset:])
			}
		}
	}
	d.shownIf(count > shownItems).text(" and %d more", count-shownItems)
}

// record describes a record, given its chunk's bytes from there on.
func (d description) record(r *Record, b []byte) {
	d.field("kind", r.Kind.String(), " %s")
	d.set("offset", r.Offset)
	switch r.Kind {
	case wire.Blocked:
	case wire.Credit:
		d.field("limit", r.Len, " limit=%d")
		d.flag("tight", r.Flags&wire.Tight != 0)
	case wire.Abort, wire.Vouch:
		d.field("id", r.ID, " id=%d")
	case wire.Grant:
		d.field("id", r.ID, " id=%d")
		d.field("len", r.Len, " len=%d")
	case wire.Reply:
		d.field("id", r.ID, " id=%d")
		d.field("status", r.Status.String(), " (%s)")
	case wire.More:
		d.field("len", r.Payload, " len=%d")
	default:
		d.field("len", r.Len, " len=%d")
	}
	if r.Flags&wire.Tagged != 0 {
		d.field("tag", hex64(r.Tag), " tag=%#x")
	}
	if r.Flags&wire.HasData != 0 {
		d.field("data", hex64(r.Data), " data=%#x")
	}
	if r.Flags&wire.Confirm != 0 {
		d.flag("confirm", true)
	}
	if r.IsUnordered() {
		d.flag("unordered", true)
	}
	if r.Kind >= wire.Atomic && r.Kind <= wire.Compare {
		d.atomic(uint32(r.Datatype), uint32(r.AtomicOp))
	}
	d.spans(r.Spans)
	b = b[r.Size:]
	d.payload(b[:min(r.Payload, uint64(len(b)))], r.Payload)
}

// stream has ">" for a stream that the frame's sender has opened, and "<" for one of its peer's.
func (d description) stream(id wire.StreamID) {
	d.field("stream", id.Number(), " stream %d")
	d.text("%c", "><"[id&1])
	d.set("from_opener", id.OpenedBySender())
}

func (d description) segment(s *wire.Segment) {
	d.carrier(s.Resend)
	d.stream(s.ID)
	d.field("offset", s.Offset, " @%d")
	d.field("len", s.Len, "+%d")
	d.flag("fin", s.Fin)
	switch open, status := CallIn(s); {
	case open != nil:
		d.field("method", string(open.Method), ": call %+q")
		d.set("timeout_us", open.Timeout.Microseconds())
		d.shownIf(open.Timeout > 0).text(" timeout=%v", open.Timeout.Round(time.Microsecond))
	case status != nil:
		d.text(": ")
		d.outcome(status)
	case d.line != nil:
		d.payload(s.Data, uint64(s.Len))
	}
}

func (d description) outcome(s *callwire.Status) {
	d.field("outcome", s.Outcome.String(), "%s")
	d.optional("code", s.Code, " with code %d")
	d.optional("text", s.Text, " %+.100q")
}

// DescribeStatus returns how a call ended, in printable ASCII.
func DescribeStatus(s *callwire.Status) string {
	var text []byte
	description{line: &text}.outcome(s)
	return string(text)
}

func (d description) status(s *wire.StreamStatus) {
	d.text(" |")
	d.stream(s.ID)
	if s.Closed {
		d.field("closed", s.Code.String(), " closed (%s)")
		d.field("size", s.Size, " size=%d")
		d.field("limit", s.Limit, " received=%d")
	} else {
		d.field("limit", s.Limit, " limit=%d")
	}
	d.optional("label", s.Label, " label=%d")
	d.flag("blocked", s.Blocked)
}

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
