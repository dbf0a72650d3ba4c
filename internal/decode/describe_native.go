package decode

import (
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

func (d description) native(n *NativePacket) {
	d.field("kind", n.Type.String(), " %s")
	d.set("session", hex64(n.Session))
	switch n.Type {
	case wire.TypeData:
		d.text(" %016x", n.Session)
		d.field("number", n.Number, " #%d")
		d.optional("path", n.Path, " path=%d")
		d.set("opaque", n.Opaque)
	case wire.TypeHello:
		d.field("id", hex64(n.Number), " id=%016x")
	case wire.TypeWelcome:
		d.text(" %016x", n.Session)
		d.field("id", hex64(n.Number), " id=%016x")
	case wire.TypeRetry:
		d.text(" %016x", n.Session)
	case wire.TypeRefuse:
		d.text(" %016x:", n.Session)
		d.field("reason", wire.Refusal(n.Number).String(), " %s")
	case wire.TypeReset:
		d.field("id", hex64(n.Number), " %016x")
	}
	d.set("from_context", n.From)
	d.set("to_context", n.To)
	if n.From != 0 || n.To != 0 {
		d.text(" context=%d>%d", n.From, n.To)
	}
	d.set("sealed", n.Sealed)
	d.word(" encrypted", n.Sealed)
	d.word(" phase=1", n.Sealed && n.KeyPhase)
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
	p.set("rails", append([]netip.AddrPort{}, q.Rails...))
	if len(q.Rails) > 0 {
		p.text(" rails=%v", q.Rails)
	}
	p.optional("paths", q.Paths, " paths=%d")
	p.set("service", q.Service.String())
	p.set("engines", q.Engines)
	if q.Service != wire.NoService {
		p.text(" service=%v engines=%d", q.Service, q.Engines)
	}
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
	if f.Has.Chunks() {
		d.set("resend", n.Resend())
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
		switch {
		case i == shownItems:
			d.text(" and %d more", len(a.Ranges)-i)
		case i < shownItems && r.Hi-r.Lo > 1:
			d.text(" %d-%d", r.Lo, r.Hi-1)
		case i < shownItems:
			d.text(" %d", r.Lo)
		}
	}
	d.set("ranges", ranges)
	d.set("window", a.Window)
	d.field("hold_us", a.Hold.Microseconds(), " hold=%dus")
	d.optional("marked", a.Marked, " marked=%d")
}

// carrier starts the description of a chunk or a segment.
func (d description) carrier(resend bool) {
	d.text(" |")
	d.word(" RESEND", resend)
	d.set("resend", resend)
}

// chunk describes a chunk, and those of a packet's records that start in it.
func (d description) chunk(c *wire.Chunk, records []Record) {
	d.carrier(c.Resend)
	d.field("stream", c.Stream.String(), " %s")
	if c.Len == 0 { // The snap length cut the rest of its header.
		d.line = nil
	}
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
				d.word(":", count == 1)
				d.word(",", count > 1)
				d.item("records").record(r, c.Data[r.Offset-c.Offset:])
			}
		}
	}
	if count > shownItems {
		d.text(" and %d more", count-shownItems)
	}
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
		if open.Timeout > 0 {
			d.text(" timeout=%v", open.Timeout.Round(time.Microsecond))
		}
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
