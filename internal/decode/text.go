package decode

import (
	"fmt"
	"math/bits"

	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

const (
	// A line shows this many of a packet's records and ack ranges. JSON has them all.
	shownItems = 4
	// It shows this much of a message.
	shownBytes = 16
)

// AppendText appends a line that describes p, without a line end. Payloads are
// quoted, so the line is printable ASCII whatever the packet holds.
func (p *Packet) AppendText(b []byte) []byte {
	if p.File != 0 {
		b = fmt.Appendf(b, "%d:%-5d", p.File, p.Frame)
	} else {
		b = fmt.Appendf(b, "%5d", p.Frame)
	}
	if e := p.ICMP; e != nil {
		return fmt.Appendf(b, " %10.6f %v > %v ICMP %s, about %v > %v %s %d B", p.Elapsed.Seconds(), e.From, e.To, describeICMP(e), p.Src, p.Dst, p.Wire, p.Len)
	}
	b = fmt.Appendf(b, " %10.6f %v > %v %s %d B ", p.Elapsed.Seconds(), p.Src, p.Dst, p.Wire, p.Len)
	switch {
	case p.Err != nil:
		return fmt.Appendf(b, "[not valid: %v]", p.Err)
	case p.Wire == Native:
		b = p.Native.appendText(b)
	default:
		b = appendLibfabric(b, &p.Libfabric, p.Len)
	}
	if p.Marked {
		b = append(b, " [CE]"...)
	}
	if p.Inferred {
		return append(b, " [inferred]"...)
	} else if p.Cut {
		return append(b, " [cut]"...)
	}
	return b
}

func describeICMP(e *pcap.ICMP) string {
	s := string(e.Problem)
	if e.Problem == pcap.Undeliverable {
		s += fmt.Sprintf(" (type %d, code %d)", e.Type, e.Code)
	}
	if e.MTU > 0 {
		s += fmt.Sprintf(" (MTU %d)", e.MTU)
	}
	if e.Tunnel != "" {
		s += " for the " + e.Tunnel + " tunnel"
	}
	return s
}

func (n *NativePacket) appendText(b []byte) []byte {
	b = append(b, n.Type.String()...)
	switch n.Type {
	case wire.TypeData:
		b = fmt.Appendf(b, " %016x #%d", n.Session, n.Number)
	case wire.TypeHello:
		b = fmt.Appendf(b, " id=%016x", n.Number)
	case wire.TypeWelcome:
		b = fmt.Appendf(b, " %016x id=%016x", n.Session, n.Number)
	case wire.TypeRetry:
		b = fmt.Appendf(b, " %016x", n.Session)
	case wire.TypeRefuse:
		b = fmt.Appendf(b, " %016x: %v", n.Session, wire.Refusal(n.Number))
	case wire.TypeReset:
		b = fmt.Appendf(b, " %016x", n.Number)
	}
	if n.Path != 0 {
		b = fmt.Appendf(b, " path=%d", n.Path)
	}
	if n.From != 0 || n.To != 0 {
		b = fmt.Appendf(b, " context=%d>%d", n.From, n.To)
	}
	if n.Sealed {
		b = append(b, " encrypted"...)
	}
	if n.Sealed && n.KeyPhase {
		b = append(b, " phase=1"...)
	}
	if n.AckWait != wire.AckNow {
		b = fmt.Appendf(b, " wait=%dus", n.AckWait.Duration().Microseconds())
	}
	if n.Demand != 0 {
		b = fmt.Appendf(b, " demand=%d", n.Demand.Bytes())
	}
	if n.Cookie {
		b = append(b, " cookie"...)
	}
	if q := &n.Params; n.HasParams {
		b = fmt.Appendf(b, " credit=%d window=%d mtu=%d lease=%v", q.Credit, q.Window, q.MaxMTU, q.Lease)
		if q.Query != 0 {
			b = fmt.Appendf(b, " query=%016x", q.Query)
		}
		if q.Endpoint != 0 {
			b = fmt.Appendf(b, " endpoint=%016x", q.Endpoint)
		}
		if len(q.Rails) > 0 {
			b = fmt.Appendf(b, " rails=%v", q.Rails)
		}
		if q.Paths != 0 {
			b = fmt.Appendf(b, " paths=%d", q.Paths)
		}
		if q.Service != wire.NoService {
			b = fmt.Appendf(b, " service=%v engines=%d", q.Service, q.Engines)
		}
		if q.Private {
			b = append(b, " private"...)
		}
		if q.Parent != 0 {
			b = fmt.Appendf(b, " parent=%016x", q.Parent)
		}
	}
	return n.appendFrames(b)
}

// plainFrames names the frames that have nothing else to show.
func (n *NativePacket) plainFrames() []string {
	var names []string
	for _, f := range [...]struct {
		has  wire.Has
		name string
	}{{wire.HasPing, "ping"}, {wire.HasChallenge, "challenge"}, {wire.HasResponse, "response"}, {wire.HasGoodbye, "goodbye"}, {wire.HasDefer, "defer"}} {
		if n.Frames.Has&f.has != 0 {
			names = append(names, f.name)
		}
	}
	if d := n.Frames.Detour; n.Frames.Has&wire.HasDetour != 0 {
		names = append(names, "detour-"+d.Kind.String())
	}
	if n.Probe() {
		names[0] = "mtu-probe"
	}
	return names
}

func (n *NativePacket) appendFrames(b []byte) []byte {
	if n.Frames.Has&wire.HasAck != 0 {
		b = appendAck(b, &n.Frames.Ack)
	}
	for _, name := range n.plainFrames() {
		b = append(append(b, " | "...), name...)
	}
	for c := range n.Chunks {
		b = append(b, " | "...)
		if c.Resend {
			b = append(b, "RESEND "...)
		}
		b = append(b, c.Stream.String()...)
		if c.Len == 0 {
			continue
		}
		if c.Stream >= wire.MessageBody {
			b = fmt.Appendf(b, " id=%d", c.ID)
		}
		b = n.appendRecords(fmt.Appendf(b, " @%d+%d", c.Offset, c.Len), c)
	}
	for i := range n.Frames.Segments {
		b = appendSegment(append(b, " | "...), &n.Frames.Segments[i])
	}
	for i := range n.Frames.Statuses {
		b = appendStatus(append(b, " | "...), &n.Frames.Statuses[i])
	}
	if n.Frames.Has&wire.HasUnseen != 0 {
		b = fmt.Appendf(b, " | unseen from stream %d", n.Frames.Unseen)
	}
	return b
}

func appendAck(b []byte, a *wire.Ack) []byte {
	b = append(b, " | ack"...)
	for i, r := range a.Ranges {
		if i == shownItems {
			b = fmt.Appendf(b, " and %d more", len(a.Ranges)-i)
			break
		}
		b = fmt.Appendf(b, " %d", r.Lo)
		if r.Hi-r.Lo > 1 {
			b = fmt.Appendf(b, "-%d", r.Hi-1)
		}
	}
	b = fmt.Appendf(b, " hold=%dus", a.Hold.Microseconds())
	if a.Marked > 0 {
		b = fmt.Appendf(b, " marked=%d", a.Marked)
	}
	return b
}

func (n *NativePacket) appendRecords(b []byte, c *wire.Chunk) []byte {
	count, sep := 0, ": "
	for i := range n.Records {
		r := &n.Records[i]
		if r.Lane != c.Stream {
			continue
		}
		count++
		if count <= shownItems {
			b, sep = appendPayload(r.appendText(append(b, sep...)), r.payload(c), r.Payload), ", "
		}
	}
	if count > shownItems {
		b = fmt.Appendf(b, " and %d more", count-shownItems)
	}
	return b
}

// payload returns what c, where r starts, holds of r's payload.
func (r *Record) payload(c *wire.Chunk) []byte {
	rest := c.Data[r.Offset-c.Offset+uint64(r.Size):]
	return rest[:min(r.Payload, uint64(len(rest)))]
}

func (r *Record) appendText(b []byte) []byte {
	b = append(b, r.Kind.String()...)
	switch r.Kind {
	case wire.Blocked:
	case wire.Credit:
		b = fmt.Appendf(b, " limit=%d", r.Len)
	case wire.Abort, wire.Vouch:
		b = fmt.Appendf(b, " id=%d", r.ID)
	case wire.Grant:
		b = fmt.Appendf(b, " id=%d len=%d", r.ID, r.Len)
	case wire.Reply:
		b = fmt.Appendf(b, " id=%d (%v)", r.ID, r.Status)
	case wire.More:
		b = fmt.Appendf(b, " len=%d", r.Payload)
	default:
		b = fmt.Appendf(b, " len=%d", r.Len)
	}
	if r.Flags&wire.Tagged != 0 {
		b = fmt.Appendf(b, " tag=%#x", r.Tag)
	}
	if r.Flags&wire.HasData != 0 {
		b = fmt.Appendf(b, " data=%#x", r.Data)
	}
	if r.Flags&wire.Confirm != 0 {
		b = append(b, " confirm"...)
	}
	if r.IsUnordered() {
		b = append(b, " unordered"...)
	} else if r.Flags&wire.Tight != 0 {
		b = append(b, " tight"...)
	}
	if r.isAtomic() {
		b = append(append(b, ' '), atomicName(uint32(r.Datatype), uint32(r.AtomicOp))...)
	}
	return appendSpans(b, r.Spans)
}

func (r *Record) isAtomic() bool { return r.Kind >= wire.Atomic && r.Kind <= wire.Compare }

func appendSpans(b []byte, spans []wire.Span) []byte {
	for _, s := range spans {
		b = fmt.Appendf(b, " key=%#x@%#x+%d", s.Key, s.Offset, s.Len)
	}
	return b
}

// appendPayload shows the start of a payload of size bytes: as text if it is, or else in hex.
func appendPayload(b, payload []byte, size uint64) []byte {
	payload = payload[:min(len(payload), shownBytes)]
	if len(payload) == 0 {
		return b
	}
	format := " %+q"
	for _, c := range payload {
		if c < ' ' || c > '~' {
			format = " <%x>"
		}
	}
	b = fmt.Appendf(b, format, payload)
	if size > uint64(len(payload)) {
		b = append(b, "..."...)
	}
	return b
}

// Both wires number these as libfabric does.
var (
	datatypeNames = []string{
		"int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
		"float32", "float64", "complex64", "complex128",
	}
	atomicOpNames = []string{
		"min", "max", "sum", "product", "logical-or", "logical-and", "or", "and", "logical-xor", "xor",
		"read", "write", "swap-eq", "swap-ne", "swap-le", "swap-lt", "swap-ge", "swap-gt", "swap-masked",
	}
)

func atomicName(datatype, op uint32) string {
	name := func(names []string, i uint32) string {
		if i < uint32(len(names)) {
			return names[i]
		}
		return fmt.Sprint(i)
	}
	return name(atomicOpNames, op) + "(" + name(datatypeNames, datatype) + ")"
}

// describeReport returns what an ack's trailer says, if it has one: its
// sender's state, and how many packets it holds out of order.
func describeReport(ack *fiwire.Packet) (state string, held int) {
	var r fiwire.Report
	if len(ack.Payload) == 0 || r.Parse(ack.Payload) != nil {
		return "", 0
	}
	for _, c := range r.Held {
		held += bits.OnesCount8(c)
	}
	return map[fiwire.State]string{
		fiwire.Ready: "ready", fiwire.Busy: "busy", fiwire.Refused: "refused (" + r.Status.String() + ")",
		fiwire.Closed: "closed", fiwire.Unknown: "unknown session",
	}[r.State], held
}

func appendLibfabric(b []byte, f *fiwire.Packet, length int) []byte {
	if f.IsProbe() {
		return fmt.Appendf(b, "probe peer=%d", f.Peer)
	}
	b = append(b, f.Type.String()...)
	switch f.Type {
	case fiwire.TypeRTS:
		return fmt.Appendf(b, " id=%d source=%v", f.RTSAddr, f.Source)
	case fiwire.TypeCTS:
		return fmt.Appendf(b, " for=%d id=%d", f.RTSAddr, f.CTSAddr)
	case fiwire.TypeAck:
		b = fmt.Appendf(b, " peer=%d next=%d window=%d", f.Peer, f.Seq, f.Window)
		if state, held := describeReport(f); state != "" {
			b = fmt.Appendf(b, " held=%d %s", held, state)
		}
		return b
	case fiwire.TypeData, fiwire.TypeDataRead:
		size := max(length-fiwire.DataLen, 0)
		b = fmt.Appendf(b, " peer=%d #%d tx=%d segment=%d len=%d", f.Peer, f.Seq, f.TxID, f.SegNo, size)
		if f.Type == fiwire.TypeDataRead && f.SegNo == 0 { // the start of a result
			b = appendPayload(b, f.Payload, uint64(size))
		}
		return b
	}
	b = fmt.Appendf(b, " peer=%d #%d len=%d", f.Peer, f.Seq, f.Len(length))
	if f.Flags&fiwire.Inline == 0 {
		b = fmt.Appendf(b, " tx=%d segments=%d", f.TxID, f.NumSegs)
	}
	if f.Flags&fiwire.HasTag != 0 {
		b = fmt.Appendf(b, " tag=%#x", f.Tag)
	}
	if f.Flags&fiwire.HasData != 0 {
		b = fmt.Appendf(b, " data=%#x", f.Data)
	}
	if f.Type.IsAtomic() {
		b = append(append(b, ' '), atomicName(f.Datatype, f.AtomicOp)...)
	}
	return appendPayload(appendSpans(b, f.Targets[:f.NumTargets]), f.Payload, uint64(max(length-f.HeaderLen(), 0)))
}
