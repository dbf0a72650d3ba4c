package decode_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// fields has the values of each of the dissector's fields in one frame.
type fields map[string][]string

// add takes pairs of a name and a value.
func (f fields) add(prefix string, pairs ...any) {
	for i := 0; i < len(pairs); i += 2 {
		name, v := prefix+"."+pairs[i].(string), pairs[i+1]
		text := fmt.Sprintf("%d", v)
		switch v := v.(type) {
		case bool:
			text = map[bool]string{false: "0", true: "1"}[v]
		case string:
			text = v
		}
		f[name] = append(f[name], text)
	}
}

func (f fields) addIf(cond bool, prefix string, pairs ...any) {
	if cond {
		f.add(prefix, pairs...)
	}
}

func (f fields) native(n *decode.NativePacket) {
	f.add("rxd", "type", n.Type, "sealed", n.Sealed, "key_phase", n.KeyPhase, "path", n.Path, "len", n.Len, "to", n.To, "from", n.From, "session", n.Session)
	switch n.Type {
	case wire.TypeData:
		f.add("rxd", "number", n.Number, "ack_wait", uint8(n.AckWait), "demand", uint8(n.Demand))
	case wire.TypeRefuse:
		f.add("rxd", "refusal", n.Number)
	default:
		f.add("rxd", "id", n.Number)
	}
	q, fr := &n.Params, &n.Frames
	f.addIf(n.HasParams, "rxd.params", "lease", q.Lease.Milliseconds(), "credit", q.Credit, "window", q.Window, "max_mtu", q.MaxMTU, "query", q.Query)
	f.addIf(n.HasParams && (n.Version > 1 || q.Endpoint != 0), "rxd.params", "endpoint", q.Endpoint)
	f.addIf(n.HasParams && n.Version > 1, "rxd.params", "paths", q.Paths, "port", q.Port, "service", q.Service, "private", q.Private, "engines", q.Engines, "parent", q.Parent)
	f.addIf(fr.Has&wire.HasUnseen != 0, "rxd", "unseen", fr.Unseen)
	for _, s := range fr.Segments {
		f.add("rxd", "stream", s.ID.Number(), "from_opener", s.ID.OpenedBySender())
		f.add("rxd.segment", "offset", s.Offset, "len", s.Len, "fin", s.Fin, "resend", s.Resend)
		if open, status := decode.CallIn(&s); open != nil {
			f.add("rxd.call", "timeout", open.Timeout)
		} else if status != nil {
			f.add("rxd.call", "outcome", status.Outcome, "code", status.Code)
		}
	}
	for _, s := range fr.Statuses {
		f.add("rxd", "stream", s.ID.Number(), "from_opener", s.ID.OpenedBySender())
		f.add("rxd.status", "limit", s.Limit, "blocked", s.Blocked)
		f.addIf(s.Label != 0, "rxd.status", "label", s.Label)
		f.addIf(s.Closed, "rxd.status", "closed", s.Code, "size", s.Size)
	}
	f.addIf(fr.Has&wire.HasChallenge != 0, "rxd", "challenge", fr.Challenge)
	f.addIf(fr.Has&wire.HasResponse != 0, "rxd", "response", fr.Response)
	f.addIf(fr.Has&wire.HasGoodbye != 0, "rxd", "goodbye", fr.Goodbye)
	f.addIf(fr.Has&wire.HasDetour != 0, "rxd", "detour", 8*uint8(fr.Detour.Kind)+fr.Detour.Path)
	f.addIf(fr.Has&wire.HasDefer != 0, "rxd.defer", "packets", fr.Defer.Packets, "wait", fr.Defer.Wait.Microseconds())
	if a := &fr.Ack; fr.Has&wire.HasAck != 0 {
		f.add("rxd.ack", "hold", a.Hold.Microseconds(), "window", a.Window/1024, "marked", a.Marked)
		for _, r := range a.Ranges {
			f.add("rxd.ack", "first", r.Lo, "last", r.Hi-1)
		}
	}
	for c := range n.Chunks {
		f.add("rxd.chunk", "stream", c.Stream, "resend", c.Resend, "offset", c.Offset, "len", c.Len)
		f.addIf(c.Stream >= wire.MessageBody, "rxd.chunk", "id", c.ID)
		f.addIf(c.Stream < wire.MessageBody, "rxd.chunk", "skip", c.Skip)
	}
	for _, r := range n.Records {
		is := func(kinds ...wire.Kind) bool { return slices.Contains(kinds, r.Kind) }
		f.add("rxd.record", "kind", r.Kind, "offset", r.Offset)
		f.addIf(r.Flags&wire.Tagged != 0, "rxd.record", "tag", r.Tag)
		f.addIf(r.Flags&wire.HasData != 0, "rxd.record", "data", r.Data)
		f.addIf(is(wire.Message, wire.Announce, wire.Grant), "rxd.record", "len", r.Len)
		f.addIf(is(wire.Credit), "rxd.record", "limit", r.Len, "tight", r.Flags&wire.Tight != 0)
		f.addIf(is(wire.Abort, wire.Reply, wire.Grant, wire.Vouch), "rxd.record", "id", r.ID)
		f.addIf(r.Kind <= wire.Announce, "rxd.record", "unordered", r.IsUnordered())
		f.addIf(is(wire.Reply), "rxd.record", "status", r.Status)
		f.addIf(is(wire.Atomic, wire.Fetch, wire.Compare), "rxd.record", "datatype", r.Datatype, "op", r.AtomicOp)
		for _, s := range r.Spans {
			f.add("rxd.span", "key", s.Key, "offset", s.Offset, "len", s.Len)
		}
	}
}

func (f fields) libfabric(p *fiwire.Packet) {
	const name = "firxd"
	f.add(name, "type", p.Type)
	f.addIf(p.Type == fiwire.TypeRTS, name, "rts_addr", p.RTSAddr, "source.port", p.Source.Port(), "source.ipv6", p.Source.Addr().String())
	f.addIf(p.Type == fiwire.TypeCTS, name, "rts_addr", p.RTSAddr, "cts_addr", p.CTSAddr)
	f.addIf(p.Type == fiwire.TypeAck, name, "peer", p.Peer, "seq", p.Seq, "window", p.Window)
	f.addIf(p.Type.Sequenced(), name, "peer", p.Peer, "seq", p.Seq)
	f.addIf(p.Type >= fiwire.TypeData, name, "tx_id", p.TxID, "seg_no", p.SegNo)
	f.addIf(p.Flags&fiwire.HasTag != 0, name, "tag", p.Tag)
	f.addIf(p.Flags&fiwire.HasData != 0, name, "data", p.Data)
	f.addIf(p.Type.IsOp() && p.Flags&fiwire.Inline == 0, name, "size", p.Size, "num_segs", p.NumSegs, "tx_id", p.TxID)
	f.addIf(p.Type.IsAtomic(), name, "datatype", p.Datatype, "op", p.AtomicOp)
	if r := new(fiwire.Report); p.Type == fiwire.TypeAck && len(p.Payload) > 0 && r.Parse(p.Payload) == nil {
		f.add("firxd.report", "state", r.State, "echo", r.Echo, "held", hex.EncodeToString(r.Held))
	}
	f.addIf(len(p.Payload) > 0 && p.Type.Sequenced(), name, "payload", hex.EncodeToString(p.Payload))
	for _, s := range p.Targets[:p.NumTargets] {
		f.add("firxd.span", "key", s.Key, "offset", s.Offset, "len", s.Len)
	}
}

// canonical removes the differences in how versions of tshark spell a value.
func canonical(v string) string {
	if n, err := strconv.ParseUint(v, 0, 64); err == nil && strings.HasPrefix(v, "0x") {
		return fmt.Sprint(n)
	}
	return strings.NewReplacer("True", "1", "False", "0").Replace(v)
}

// tshark returns the named fields of each frame, as the dissectors see them.
func tshark(t *testing.T, file []byte, names ...string) (rows []string) {
	t.Helper()
	cmd := exec.Command(testnet.NeedProgram(t, "tshark"), "-n", "-r", "-", "-T", "fields")
	for _, script := range []string{"rxd.lua", "firxd.lua"} {
		cmd.Args = append(cmd.Args, "-X", "lua_script:../../contrib/wireshark/"+script)
	}
	for _, name := range names {
		cmd.Args = append(cmd.Args, "-e", name)
	}
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = bytes.NewReader(file), &stderr
	cmd.Env = append(os.Environ(), "HOME="+t.TempDir()) // without the user's own copy of the plugins
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("tshark: %v\n%s", err, &stderr)
	}
	return strings.Split(strings.TrimSuffix(string(out), "\n"), "\n")
}

// Go's fuzzer cannot see into Lua, so this gives it seeded damage in one run of tshark.
func TestWiresharkDissectorSurvivesDamage(t *testing.T) {
	sample, random := dt.Trains(dt.Sample()), rand.New(rand.NewPCG(1, 2))
	var file []byte
	for range 150 {
		ds := slices.Clone(sample)
		for i := range ds {
			b := slices.Clone(ds[i].Data)
			for range random.IntN(4) {
				b[random.IntN(min(len(b), 120))] = [...]byte{0, 0xff, byte(random.IntN(32)), byte(random.Uint32())}[random.IntN(4)]
			}
			if random.IntN(8) == 0 {
				b = b[:random.IntN(len(b))]
			}
			ds[i].Data = b
		}
		format := dt.Format{Snap: random.IntN(2) * (40 + random.IntN(160))}
		file = append(file, format.Section([]uint16{101}, dt.Frames(ds, raw))...)
	}
	malformed := 0
	for i, row := range tshark(t, file, "_ws.lua.error", "rxd.malformed", "firxd.malformed", "_ws.expert.message") {
		cells := strings.Split(row, "\t")
		if cells[0] != "" {
			t.Fatalf("frame %d: %s", i+1, cells[3])
		}
		if cells[1]+cells[2] != "" {
			malformed++
		}
	}
	if malformed < 100 {
		t.Errorf("only %d packets were marked malformed", malformed)
	}
}

func TestWiresharkTimesCallsAndReaders(t *testing.T) {
	s := dt.NewScript("10.0.0.1:40010", "10.0.0.2:40011")
	s.A.Open(false)
	s.A.Send(dt.Segment(wire.Segment{Fin: true, Data: (&callwire.Open{Method: []byte("Slow")}).Append(nil)}), dt.Status(wire.StreamStatus{ID: 2, Blocked: true}))
	s.Wait(time.Second)
	s.B.Send(dt.Segment(wire.Segment{ID: 1, Data: append(callwire.AppendHead(nil, callwire.KindMessage, 4), "ab"...)}))
	s.Wait(time.Second)
	s.B.Send(dt.Segment(wire.Segment{ID: 1, Offset: 4, Fin: true, Data: (&callwire.Status{}).Append([]byte("cd"))}), dt.Status(wire.StreamStatus{ID: 3, Limit: 9}))
	rows := tshark(t, dt.File(s.Datagrams), "rxd.call.method", "rxd.call.outcome", "rxd.call.time", "rxd.status.waited")
	if got := rows[len(rows)-3:]; !slices.Equal(got, []string{"Slow\t\t\t", "\t\t\t", "Slow\t0\t2\t2"}) {
		t.Errorf("got %q", got)
	}
}

func TestWiresharkDissectorAgrees(t *testing.T) {
	sealed := dt.NewScript("10.0.0.1:40010", "10.0.0.2:40011")
	sealed.A.Open(true)
	sealed.A.Rekey()
	sealed.A.Path = 5
	sealed.A.Send(dt.Ping)
	sealed.A.Raw(append([]byte{2}, make([]byte, 63)...)) // neither wire
	file := dt.File(append(dt.Trains(dt.Sample()), sealed.Datagrams...))

	d, err := decode.NewDecoder(decode.Options{}, pcap.File{Reader: bytes.NewReader(file)})
	if err != nil {
		t.Fatal(err)
	}
	want := make(map[int]fields)
	names := []string{"rxd.malformed", "firxd.malformed", "_ws.lua.error"}
	for {
		p, err := d.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			t.Fatal(err)
		}
		if want[p.Frame] == nil {
			want[p.Frame] = fields{}
		}
		if p.Wire == decode.Native {
			want[p.Frame].native(&p.Native)
		} else {
			want[p.Frame].libfabric(&p.Libfabric)
		}
		for name := range want[p.Frame] {
			if !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}

	rows := tshark(t, file, names...)
	if len(rows) != d.Totals().Frames || len(names) < 60 {
		t.Fatalf("%d rows of %d fields for %d frames", len(rows), len(names), d.Totals().Frames)
	}
	for i, row := range rows {
		for j, cell := range strings.Split(strings.TrimSuffix(row, "\r"), "\t") {
			got := strings.FieldsFunc(cell, func(r rune) bool { return r == ',' })
			for k := range got {
				got[k] = canonical(got[k])
			}
			if want := want[i+1][names[j]]; !slices.Equal(got, want) {
				t.Errorf("frame %d, %s: tshark has %.40q, the decoder %.40q", i+1, names[j], got, want)
			}
		}
	}
}
