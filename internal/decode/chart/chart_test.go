package chart

import (
	"bytes"
	"encoding/xml"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/flow"
	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// labels draws a capture, and returns the text in the picture.
func labels(t *testing.T, ds []dt.Datagram) (texts []string) {
	t.Helper()
	a := flow.NewAnalyzer(true)
	d, err := decode.NewDecoder(decode.Options{}, pcap.File{Reader: bytes.NewReader(dt.File(ds))})
	if err != nil {
		t.Fatal(err)
	}
	for p, err := d.Next(); err == nil; p, err = d.Next() {
		a.Add(p)
	}
	svg, err := Draw(a.Finish(d.Totals().Duration))
	if err != nil {
		t.Fatal(err)
	}
	if s := string(svg); strings.Contains(s, "NaN") || strings.Contains(s, "Inf") {
		t.Error("the picture has a coordinate that is not finite")
	}
	for parser := xml.NewDecoder(bytes.NewReader(svg)); ; {
		token, err := parser.Token()
		if errors.Is(err, io.EOF) {
			return texts
		} else if err != nil {
			t.Fatal(err)
		}
		if text, ok := token.(xml.CharData); ok && len(bytes.TrimSpace(text)) > 0 {
			texts = append(texts, string(text))
		}
	}
}

func wantLabels(t *testing.T, got []string, want ...string) {
	t.Helper()
	for _, w := range want {
		if !slices.ContainsFunc(got, func(s string) bool { return strings.HasPrefix(s, w) }) {
			t.Errorf("no label starts with %q among %q", w, got)
		}
	}
}

func TestDrawsTheBusiestDirection(t *testing.T) {
	wantLabels(t, labels(t, dt.Sample()), "10.0.0.1:40000 to 10.0.0.2:7471", "sent", "acknowledged", "resent (2)", "round trip (µs)", "goodput (Mbit/s)")
}

func TestDrawsLittleOrNothing(t *testing.T) {
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.Hello(0)
	wantLabels(t, labels(t, s.Datagrams), "packet number")
	s.Wait(time.Hour)
	s.A.Hello(0)
	wantLabels(t, labels(t, s.Datagrams), "never answered", "time since the capture began (s)")
	s.A.Next = 1<<56 - 1
	s.A.Send(dt.Ping)
	wantLabels(t, labels(t, s.Datagrams), "sent")
	if _, err := Draw(nil); err == nil {
		t.Error("drew no flows without an error")
	}
}

// FuzzDraw looks for times and numbers that the axes cannot take.
func FuzzDraw(f *testing.F) {
	f.Add(dt.Format{Snap: 100}.Section([]uint16{101}, dt.Frames(dt.Sample()[:16], func(ip []byte) []byte { return ip })))
	f.Fuzz(func(t *testing.T, file []byte) {
		d, err := decode.NewDecoder(decode.Options{}, pcap.File{Reader: bytes.NewReader(file)})
		if err != nil {
			return
		}
		a := flow.NewAnalyzer(true)
		for p, err := d.Next(); err == nil; p, err = d.Next() {
			a.Add(p)
		}
		if flows := a.Finish(d.Totals().Duration); len(flows) > 0 {
			if svg, err := Draw(flows); err != nil || bytes.Contains(svg, []byte("NaN")) {
				t.Fatalf("error %v, or NaN in the picture", err)
			}
		}
	})
}
