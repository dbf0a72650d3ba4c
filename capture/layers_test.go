package capture_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/gopacket"

	"github.com/udpfab/udpfab/capture"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
)

func TestLayersSplitTrains(t *testing.T) {
	sample := dt.Sample()
	var got []gopacket.Layer
	for _, d := range datagrams(t, dt.File(dt.Trains(sample))) {
		got = append(got, d.Decode().Layers()...)
	}
	if len(got) != len(sample) {
		t.Fatalf("%d layers for %d packets", len(got), len(sample))
	}
	for i, l := range got {
		want := capture.LayerTypeNative
		if sample[i].Src.Addr().Is6() {
			want = capture.LayerTypeLibfabric
		}
		if l.LayerType() != want || !bytes.Equal(l.LayerContents(), sample[i].Data) {
			t.Errorf("layer %d is %v of %d bytes, want %v of %d", i, l.LayerType(), len(l.LayerContents()), want, len(sample[i].Data))
		}
	}

	first := got[8].(*capture.Native)
	want := []capture.Record{
		{Kind: "announce", Len: 5000, Tag: 1<<63 + 5},
		{Kind: "message", Offset: 11, Len: 200, Tag: 1<<63 + 5, Data: 0xcafe},
		{Kind: "message", Offset: 230},
	}
	if diff := cmp.Diff(want, first.Records); diff != "" || first.Type != "data" || first.Number != 1 {
		t.Errorf("%s #%d, -want +got:\n%s", first.Type, first.Number, diff)
	}
	if acked := got[16].(*capture.Native).Acked; !slices.Equal(acked, [][2]uint64{{7, 7}, {5, 5}, {0, 3}}) {
		t.Errorf("acked %v", acked)
	}
	if read := got[len(got)-4].(*capture.Libfabric); read.Type != "read_req" || read.Len != 8 || read.Spans[0].Offset != 4096 {
		t.Errorf("got %+v", read)
	}
}

func TestLayersOfOtherAndCutDatagrams(t *testing.T) {
	other := capture.Datagram{Data: []byte("hello"), Len: 5}
	if l := other.Decode().Layers(); len(l) != 1 || l[0].LayerType() != gopacket.LayerTypePayload {
		t.Errorf("got %v", l)
	}
	p := datagrams(t, dt.Format{Snap: 100}.File(dt.Sample()))[11].Decode()
	if n, ok := p.Layer(capture.LayerTypeNative).(*capture.Native); !ok || !p.Metadata().Truncated || n.Chunks[0].Offset != 200 {
		t.Errorf("got %v", p)
	}
}

func TestReaderReportsACutFile(t *testing.T) {
	file := dt.File(dt.Sample()[:1])
	r, err := capture.NewReader(bytes.NewReader(file[:len(file)-1]))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := r.Next(); !errors.Is(err, capture.ErrCutShort) {
		t.Errorf("got %v", err)
	}
}

func FuzzLayers(f *testing.F) {
	for _, d := range dt.Trains(dt.Sample()) {
		f.Add(d.Data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, first := range []gopacket.LayerType{capture.LayerTypeNative, capture.LayerTypeLibfabric} {
			var joined []byte
			p := gopacket.NewPacket(data, first, gopacket.DecodeOptions{SkipDecodeRecovery: true})
			for _, l := range p.Layers() {
				joined = append(joined, l.LayerContents()...)
			}
			if !bytes.Equal(joined, data) {
				t.Fatalf("the layers of % x make up % x", data, joined)
			}
		}
	})
}
