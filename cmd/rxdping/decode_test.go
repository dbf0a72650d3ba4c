package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/wire"
)

func decodeRun(ctx context.Context, in io.Reader, out io.Writer, args ...string) (stderr string, err error) {
	var b strings.Builder
	cmd := decodeCommand(newPrinter(out, &b))
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetIn(in)
	cmd.SetOut(out)
	cmd.SetArgs(append([]string{}, args...))
	err = cmd.ExecuteContext(ctx)
	return b.String(), err
}

type decodeLine struct {
	Type, Error       string
	Packets, Messages int
	Warnings          []string
}

// decodeJSON returns the summary of a capture, and how many lines there are of each type.
func decodeJSON(t *testing.T, file []byte, args ...string) (last decodeLine, types map[string]int, err error) {
	t.Helper()
	var out bytes.Buffer
	_, err = decodeRun(t.Context(), bytes.NewReader(file), &out, append(args, "--json", "-")...)
	types = make(map[string]int)
	for line := range bytes.Lines(out.Bytes()) {
		last = decodeLine{}
		if err := json.Unmarshal(line, &last); err != nil {
			t.Fatalf("%v in %s", err, line)
		}
		types[last.Type]++
	}
	if last.Type != "summary" || types["summary"] != 1 {
		t.Fatalf("%q: want one summary, on the last line:\n%s", args, &out)
	}
	return last, types, err
}

func decodeTempFile(t *testing.T, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestDecodeFilters(t *testing.T) {
	sample, v4 := dt.Sample(), 0
	for _, d := range sample {
		if d.Src.Addr().Is4() {
			v4++
		}
	}
	for args, want := range map[string]int{
		"":                                   len(sample),
		"--port 7471":                        v4,
		"--port 7471,40002":                  len(sample),
		"--host 10.0.0.9/24":                 v4,
		"--host ::ffff:10.0.0.2":             v4,
		"--host [fd00::2]":                   len(sample) - v4,
		"--host fd00::2%eth0":                len(sample) - v4,
		"--host fd00::2 --host 10.0.0.1":     len(sample),
		"--host fd00::2 --port 7471":         0,
		"--host 10.0.0.1,fd00::1 --port 123": 0,
	} {
		last, types, err := decodeJSON(t, dt.File(dt.Trains(sample)), strings.Fields(args)...)
		if err != nil || last.Packets != want || types["packet"] != want || (want == 0) != (len(last.Warnings) == 1) {
			t.Errorf("%q: lines %v, summary %+v, error %v; want %d packets", args, types, last, err, want)
		}
	}
}

func TestDecodeSummaryAndPlot(t *testing.T) {
	path := decodeTempFile(t, "sample.pcap", dt.File(dt.Sample()))
	var out strings.Builder
	if stderr, err := decodeRun(t.Context(), nil, &out, path, "--plot", path+".svg"); err != nil || stderr != "" {
		t.Fatal(err, stderr)
	}
	for _, want := range []string{"10.0.0.1:40000 <> 10.0.0.2:7471  native wire", "finding: 10.0.0.2:7471 refused", "rxd packets in 2 flows"} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("no %q in:\n%s", want, &out)
		}
	}
	if svg, err := os.ReadFile(path + ".svg"); err != nil || !bytes.Contains(svg, []byte("goodput")) {
		t.Errorf("the picture has %d bytes and no goodput panel: %v", len(svg), err)
	}
}

func TestDecodeKeepsWhatCameBeforeDamage(t *testing.T) {
	file, n := dt.File(dt.Sample()), len(dt.Sample())
	last, _, err := decodeJSON(t, file[:len(file)-1], "--summary")
	if err != nil || last.Packets != n-1 || len(last.Warnings) != 1 {
		t.Errorf("cut short: %+v, %v", last, err)
	}
	last, types, err := decodeJSON(t, append(file, bytes.Repeat([]byte{0xff}, 16)...), "--summary")
	if err == nil || last.Error != err.Error() || last.Packets != n || types["flow"] != 2 || types["packet"] != 0 {
		t.Errorf("damaged: lines %v, %+v, %v", types, last, err)
	}
	last, _, err = decodeJSON(t, nil)
	if err == nil || last.Error != "standard input: the capture is empty" {
		t.Errorf("empty: %+v, %v", last, err)
	}
}

func TestDecodeSeveralFiles(t *testing.T) {
	sample := dt.Sample()
	first, rest := dt.File(sample[:26]), dt.File(sample[26:])
	empty, damaged := decodeTempFile(t, "empty.pcap", nil), decodeTempFile(t, "damaged.pcap", append(first, bytes.Repeat([]byte{0xff}, 16)...))
	last, _, err := decodeJSON(t, rest, empty, decodeTempFile(t, "first.pcap", first))
	if err != nil || last.Packets != len(sample) || len(last.Warnings) != 1 || !strings.Contains(last.Warnings[0], "empty.pcap") {
		t.Errorf("with an empty file: %+v, %v", last, err)
	}
	last, _, err = decodeJSON(t, rest, damaged)
	if err == nil || !strings.Contains(err.Error(), "damaged.pcap: ") || last.Packets != len(sample) {
		t.Errorf("with a damaged file: %+v, %v", last, err)
	}
}

func TestDecodeShowsICMPErrorsOnce(t *testing.T) {
	hello := dt.Sample()[0]
	bounce := dt.ICMP(hello.Dst.Addr(), hello.Src.Addr(), 3, 3, 0, hello.IP())
	file := dt.Format{}.Pcap(101, []dt.Frame{{Data: hello.IP()}, {Data: dt.Routed(hello.IP())}, {Data: bounce}, {Data: dt.Routed(bounce)}})
	if last, types, err := decodeJSON(t, file); err != nil || last.Packets != 1 || types["packet"] != 1 || types["icmp"] != 1 {
		t.Errorf("lines %v, summary %+v, error %v", types, last, err)
	}
}

// The sample that TestPromises reads has none of these.
func TestDecodeJSONOfErrorsAndOtherTraffic(t *testing.T) {
	hello := dt.Sample()[0]
	other := dt.Datagram{Src: hello.Dst, Dst: hello.Src, Data: []byte("other")}
	tooBig := dt.ICMP(hello.Dst.Addr(), hello.Src.Addr(), 3, 4, 1400, hello.IP())
	path := decodeTempFile(t, "errors.pcap", dt.Format{}.Pcap(101, []dt.Frame{{Data: other.IP()}, {Data: tooBig}}))
	var out strings.Builder
	if _, err := decodeRun(t.Context(), bytes.NewReader(dt.File(nil)), &out, "--json", "-", path); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		`{"type":"icmp","file":2,"frame":2,`,
		`"icmp":{"code":4,"from":"10.0.0.2","mtu":1400,"problem":"packet too big","tunnel":"","type":3}`,
		`"icmp_errors":1,"skipped":[{"what":"UDP port 7471","frames":1}]`,
	} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("no %s in:\n%s", want, &out)
		}
	}
}

// The decoder has its own copy of the bytes that start these datagrams.
func TestDecodeNamesBareDatagrams(t *testing.T) {
	path := filepath.Join(t.TempDir(), "dgram.pcapng")
	invoke(t, "-c 1 --dgram --pcap", path, serveLoopback(t)).want(0)
	stderr, err := decodeRun(t.Context(), nil, io.Discard, "--summary", path)
	if err != nil || !strings.Contains(strings.Join(strings.Fields(stderr), " "), "bare datagrams of rxdping --dgram") {
		t.Errorf("got %q and error %v", stderr, err)
	}
}

func TestDecodeFitsTheTerminal(t *testing.T) {
	var out strings.Builder
	file := dt.Format{Snap: 100}.File(dt.Sample())
	for _, arg := range []string{"--summary", "--help"} {
		stderr, err := decodeRun(t.Context(), bytes.NewReader(file), &out, arg, "-")
		if err != nil {
			t.Fatal(err)
		}
		out.WriteString(stderr)
	}
	for line := range strings.SplitSeq(out.String(), "\n") {
		if utf8.RuneCountInString(line) > decode.Columns {
			t.Errorf("too wide: %q", line)
		}
	}
}

func TestDecodeKeyLog(t *testing.T) {
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.Open(true)
	s.A.Send(s.A.Records(dt.Record(wire.Message, 5)))
	file := dt.File(s.Datagrams)
	if last, _, err := decodeJSON(t, file); err != nil || last.Packets != len(s.Datagrams) || last.Messages != 0 || len(last.Warnings) != 1 {
		t.Errorf("without keys: %+v, %v", last, err)
	}
	if last, _, err := decodeJSON(t, file, "--key-log", decodeTempFile(t, "keys", s.KeyLog.Bytes())); err != nil || last.Messages != 1 || last.Warnings != nil {
		t.Errorf("with keys: %+v, %v", last, err)
	}
}

func TestDecodeUsageErrors(t *testing.T) {
	path := decodeTempFile(t, "capture", dt.File(dt.Sample()))
	for want, args := range map[string][]string{
		"needs a capture file":        nil,
		"can be read only once":       {"-", path, "-"},
		"name the captures in it":     {filepath.Dir(path)},
		"missing.pcap":                {path + "missing.pcap"},
		`--port "70000"`:              {path, "--port", "70000"},
		`--host "10.0.0.256"`:         {path, "--host", "10.0.0.256"},
		"a port goes in --port":       {path, "--host", "10.0.0.1:7471"},
		"--plot -: ":                  {path, "--plot", "-"},
		"is a directory":              {path, "--plot", filepath.Dir(path)},
		"is an SVG file":              {path, "--plot", path + ".png"},
		"would overwrite the capture": {path, "--plot", path},
		"no rxd packets to plot":      {path, "--plot", path + ".svg", "--port", "1"},
		"--key-log":                   {path, "--key-log", path},
	} {
		if _, err := decodeRun(t.Context(), nil, io.Discard, args...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got error %v, want one with %q", args, err, want)
		}
	}
}

func TestDecodeLiveUntilInterrupted(t *testing.T) {
	in, tcpdump := io.Pipe()
	defer tcpdump.Close()
	terminal, out := io.Pipe()
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	go func() {
		_, err := decodeRun(ctx, in, out, "--json", "-")
		out.CloseWithError(err)
	}()
	if _, err := tcpdump.Write(dt.File(dt.Sample()[:1])); err != nil {
		t.Fatal(err)
	}
	lines := bufio.NewReader(terminal)
	for _, want := range []string{`"kind":"hello"`, `"type":"summary","packets":1,`} {
		if line, err := lines.ReadString('\n'); !strings.Contains(line, want) {
			t.Fatalf("got %q and %v, want %s", line, err, want)
		}
		interrupt()
	}
	if rest, err := io.ReadAll(lines); len(rest) > 0 || err != nil {
		t.Errorf("it ended with %q and %v", rest, err)
	}
}

type decodeWriterFunc func([]byte) (int, error)

func (f decodeWriterFunc) Write(b []byte) (int, error) { return f(b) }

func TestDecodeInterruptedFileSaysSo(t *testing.T) {
	path := decodeTempFile(t, "long.pcap", bytes.Repeat(dt.File(dt.Sample()), 200))
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	out := decodeWriterFunc(func(b []byte) (int, error) {
		interrupt()
		return len(b), nil
	})
	if stderr, err := decodeRun(ctx, nil, out, path); err != nil || !strings.Contains(stderr, "the rest of the file was not read") {
		t.Errorf("got %q and error %v", stderr, err)
	}
}
