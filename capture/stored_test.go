package capture_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/gopacket"

	"github.com/udpfab/udpfab/capture"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/flow"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

// People keep captures, so a file in testdata is never replaced. When the tap
// or a wire changes, store another beside it.
var store = flag.String("store", "", "keep today's capture as testdata/`NAME`.pcapng and NAME.keys")

var (
	storedClients = []rxd.Config{
		{Addr: "127.0.0.1:0"},
		{Addr: "[::1]:0", Secret: bytes.Repeat([]byte{7}, rxd.SecretLen)},
		{Addr: "127.0.0.1:0", Wire: rxd.Libfabric},
	}
	storedMessages = []string{"hello", strings.Repeat("0123456789", 300)}
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// record has each of storedClients send storedMessages through one tap.
func record(t *testing.T) (file, keys []byte) {
	var out, keyLog bytes.Buffer
	tap := capture.NewTap(nil, &out)
	for _, cfg := range storedClients {
		server, err := rxd.Open(cfg)
		must(t, err)
		defer server.Close()
		cfg.Driver, cfg.KeyLog = tap, &keyLog
		client, err := rxd.Open(cfg)
		must(t, err)
		defer client.Close()
		to, err := client.AV().Insert(server.LocalAddr())
		must(t, err)
		for _, m := range storedMessages {
			_, err := server.Post(rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, len(m))})
			must(t, errors.Join(err, client.Send(t.Context(), to, []byte(m))))
		}
		must(t, client.Shutdown(t.Context()))
	}
	recordConnection(t, rxd.Config{Addr: "127.0.0.1:0", Driver: tap})
	recordCalls(t, rxd.Config{Addr: "127.0.0.1:0", Driver: tap, KeyLog: &keyLog, Secret: storedClients[1].Secret})
	closeTap(t, tap)
	return out.Bytes(), keyLog.Bytes()
}

func recordConnection(t *testing.T, cfg rxd.Config) {
	l, err := stream.Listen("127.0.0.1:0")
	must(t, err)
	defer l.Close()
	client, err := stream.Open(cfg)
	must(t, err)
	c, err := client.Dial(t.Context(), l.Addr().String())
	must(t, err)
	accepted, err := l.Accept()
	must(t, err)
	defer accepted.Close()
	_, err = io.WriteString(c, strings.Join(storedMessages, ""))
	must(t, errors.Join(err, c.Close(), client.Shutdown(t.Context())))
}

// recordCalls has each of storedMessages echoed, and then makes a call that fails.
func recordCalls(t *testing.T, cfg rxd.Config) {
	server, err := rpc.Open(rxd.Config{Addr: cfg.Addr, Secret: cfg.Secret})
	must(t, err)
	defer server.Close()
	server.Handle("Echo", func(_ context.Context, r *rpc.Request) ([]byte, error) {
		if len(r.Body) == 0 {
			return nil, &rpc.HandlerError{Code: 3, Message: "nothing to echo"}
		}
		return r.Body, nil
	})
	client, err := rpc.Open(cfg)
	must(t, err)
	to, err := client.Endpoint().AV().Insert(server.Endpoint().LocalAddr())
	must(t, err)
	for _, m := range slices.Concat(storedMessages, []string{""}) {
		if _, err := client.Call(t.Context(), to, "Echo", []byte(m), nil); m != "" {
			must(t, err)
		}
	}
	must(t, client.Shutdown(t.Context()))
}

func wantWhole(t *testing.T, file, keys []byte) {
	all := datagrams(t, file)
	for _, d := range all {
		p := d.Decode()
		if l := p.Layers(); len(l) != 1 || l[0].LayerType() == gopacket.LayerTypePayload || p.ErrorLayer() != nil || p.Metadata().Truncated {
			t.Errorf("frame %d is not one whole rxd packet: %v", d.Frame, p)
		}
	}

	keyLog, err := decode.ReadKeyLog(bytes.NewReader(keys))
	must(t, err)
	d, err := decode.NewDecoder(decode.Options{Keys: keyLog}, pcap.File{Reader: bytes.NewReader(file)})
	must(t, err)
	a := flow.NewAnalyzer(false)
	for p, err := d.Next(); !errors.Is(err, io.EOF); p, err = d.Next() {
		must(t, err)
		a.Add(p)
	}
	totals, wantFlows := d.Totals(), len(storedClients)
	hasStreams := all[0].Data[2] > 1 // the wire's version
	if hasStreams {
		wantFlows += 2
	}
	flows := a.Finish(totals.Duration)
	if w := append(d.Warnings(), a.Warnings()...); len(w) > 0 || totals.Frames != len(all) || len(flows) != wantFlows {
		t.Fatalf("%d datagrams, %+v, warnings %q, and these flows:\n%v", len(all), totals, w, flows)
	}
	if hasStreams {
		conn, calls := flows[wantFlows-2].Directions[0], flows[wantFlows-1].Directions[0].Methods
		if conn.Connections != 1 || conn.Bytes != uint64(len(strings.Join(storedMessages, ""))) ||
			len(calls) != 1 || calls[0].Name != "Echo" || calls[0].Calls != 3 || calls[0].Failed != 1 || calls[0].Unfinished > 0 {
			t.Errorf("these are not the connection and the calls:\n%v", flows[wantFlows-2:])
		}
	}
	for i, r := range flows[:len(storedClients)] {
		sent, cfg := r.Directions[0], storedClients[i]
		if string(r.Wire) != cfg.Wire.String() || sent.Sealed != (cfg.Secret != nil) || sent.Opaque > 0 ||
			sent.Messages != uint64(len(storedMessages)) || sent.Bytes != uint64(len(strings.Join(storedMessages, ""))) {
			t.Errorf("flow %d is not what its client sent:\n%v", i, r)
		}
	}
}

func TestTodaysCaptureOpensWhole(t *testing.T) {
	file, keys := record(t)
	wantWhole(t, file, keys)
	if *store != "" && !t.Failed() {
		base := filepath.Join("testdata", *store)
		must(t, errors.Join(os.WriteFile(base+".pcapng", file, 0o666), os.WriteFile(base+".keys", keys, 0o666)))
	}
}

func TestTcpdumpReadsSeveralLinks(t *testing.T) {
	testnet.NeedRoot(t) // in a user namespace tcpdump fails to change user, even to read a file
	cmd := exec.Command(testnet.NeedProgram(t, "tcpdump"), "-nq", "-Z", "root", "-r", "-")
	file, _ := record(t)
	cmd.Stdin = bytes.NewReader(file)
	out, err := cmd.CombinedOutput()
	if want := len(datagrams(t, file)); err != nil || bytes.Count(out, []byte("UDP, length")) != want {
		t.Errorf("tcpdump: %v; want %d datagrams in:\n%s", err, want, out)
	}
}

func TestStoredCapturesOpenWhole(t *testing.T) {
	paths, err := filepath.Glob("testdata/*.pcapng")
	if len(paths) == 0 {
		t.Fatal("no stored capture:", err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			file, err := os.ReadFile(path)
			must(t, err)
			keys, err := os.ReadFile(strings.TrimSuffix(path, "pcapng") + "keys")
			must(t, err)
			wantWhole(t, file, keys)
		})
	}
}
