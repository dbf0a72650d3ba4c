package decode

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	// A line shows this many of a packet's records and ack ranges. JSON has them all.
	shownItems = 4
	// Both show this much of a message.
	shownBytes = 16
)

// A description takes what is said of a packet, so that one account of each
// field serves both forms of output. It ignores what is meant for a form that it lacks.
type description struct {
	line   *[]byte
	object object
}

// An object is a JSON object that has only the fields that apply.
type object = map[string]any

// A hex64 is a number that JSON has as a string, since many readers round large ones.
type hex64 uint64

func (v hex64) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "0x%016x", uint64(v)), nil }

// text adds to the line alone.
func (d description) text(format string, args ...any) {
	if d.line != nil {
		*d.line = fmt.Appendf(*d.line, format, args...)
	}
}

// shownIf returns d if something applies, and otherwise d without its line.
func (d description) shownIf(applies bool) description {
	if !applies {
		d.line = nil
	}
	return d
}

// set adds to the object alone.
func (d description) set(key string, v any) {
	if d.object != nil {
		d.object[key] = v
	}
}

// field adds a value to both forms.
func (d description) field(key string, v any, format string) {
	d.set(key, v)
	d.text(format, v)
}

// optional is like field, but the line leaves out a zero.
func (d description) optional(key string, v any, format string) {
	d.shownIf(!reflect.ValueOf(v).IsZero()).field(key, v, format)
}

// flag adds a truth value to the object, and its key to the line if it is true.
func (d description) flag(key string, v bool) {
	d.set(key, v)
	d.shownIf(v).text(" %s", key)
}

// child returns the description of an object inside this one.
func (d description) child(key string) description {
	if d.object == nil {
		return d
	}
	inner := object{}
	d.object[key] = inner
	return description{object: inner}
}

// item is like child, for the next object in a list.
func (d description) item(key string) description {
	if d.object == nil {
		return d
	}
	list, _ := d.object[key].([]object)
	inner := object{}
	d.object[key] = append(list, inner)
	return description{object: inner}
}

// AppendText appends a line that describes p, without a line end. Payloads are
// quoted, so the line is printable ASCII whatever the packet holds.
func (p *Packet) AppendText(b []byte) []byte {
	d := description{line: &b}
	if p.File != 0 {
		d.text("%d:%-5d", p.File, p.Frame)
	} else {
		d.text("%5d", p.Frame)
	}
	d.text(" %10.6f", p.Elapsed.Seconds())
	if p.ICMP != nil {
		d.icmp(p.ICMP)
	}
	b = p.Src.AppendTo(append(b, ' '))
	b = p.Dst.AppendTo(append(b, " > "...))
	d.text(" %s %d B", p.Wire, p.Len)
	switch {
	case p.ICMP != nil:
		return b
	case p.Err != nil:
		return fmt.Appendf(b, " [not valid: %v]", p.Err)
	case p.Wire == Native:
		d.native(&p.Native)
	default:
		d.libfabric(&p.Libfabric, p.Len)
	}
	d.shownIf(p.Marked()).text(" [CE]")
	d.shownIf(p.Inferred).text(" [inferred]")
	d.shownIf(p.Cut && !p.Inferred).text(" [cut]")
	return b
}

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
		Src: p.Src, Dst: p.Dst, Wire: p.Wire, Len: p.Len, Marked: p.Marked(), Cut: p.Cut, Inferred: p.Inferred,
	}
	switch d := (description{object: object{}}); {
	case p.ICMP != nil:
		d.icmp(p.ICMP)
		v.Type, v.ICMP = "icmp", d.object
	case p.Err != nil:
		v.Error = p.Err.Error()
	case p.Wire == Native:
		d.native(&p.Native)
		v.Native = d.object
	default:
		d.libfabric(&p.Libfabric, p.Len)
		v.Libfabric = d.object
	}
	return json.Marshal(v)
}

func (d description) icmp(e *pcap.ICMP) {
	d.field("from", e.From, " %v")
	d.text(" > %v ICMP", e.To)
	d.field("problem", e.Problem, " %s")
	d.set("type", e.Type)
	d.set("code", e.Code)
	d.shownIf(e.Problem == pcap.Undeliverable).text(" (type %d, code %d)", e.Type, e.Code)
	d.optional("mtu", e.MTU, " (MTU %d)")
	d.optional("tunnel", e.Tunnel, " for the %s tunnel")
	d.text(", about")
}

func (d description) spans(spans []wire.Span) {
	for _, s := range spans {
		d := d.item("spans")
		d.field("key", hex64(s.Key), " key=%#x")
		d.field("offset", s.Offset, "@%#x")
		d.field("len", s.Len, "+%d")
	}
}

// payload shows the start of a payload of size bytes. The line has it as text if it is, or else in hex.
func (d description) payload(b []byte, size uint64) {
	b = b[:min(len(b), shownBytes)]
	if len(b) == 0 {
		return
	}
	d.set("payload_start", hex.EncodeToString(b))
	if slices.ContainsFunc(b, func(c byte) bool { return c < ' ' || c > '~' }) {
		d.text(" <%x>", b)
	} else {
		d.text(" %+q", b)
	}
	d.shownIf(size > uint64(len(b))).text("...")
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

func (d description) atomic(datatype, op uint32) {
	name := func(names []string, i uint32) string {
		if i < uint32(len(names)) {
			return names[i]
		}
		return fmt.Sprint(i)
	}
	d.field("atomic", name(atomicOpNames, op)+"("+name(datatypeNames, datatype)+")", " %s")
}
