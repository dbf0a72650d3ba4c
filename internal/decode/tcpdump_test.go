package decode_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/capture"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/flow"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// A lab is a client on host A, a server on host B, and tcpdump beside the client.
type lab struct {
	*testing.T
	*testnet.Pair
	ctx            context.Context
	client, server *rxd.Endpoint
	serverAddr     netip.AddrPort
	to             av.Addr
	file           string
	keys           *decode.KeyLog
}

func newLab(t *testing.T, cfg testnet.Config, tcpdumpArgs ...string) *lab {
	t.Parallel()
	tcpdump := testnet.NeedProgram(t, "tcpdump")
	cfg.StaticNeighbours = true
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	l := &lab{T: t, Pair: testnet.NewPair(t, cfg), ctx: ctx, file: filepath.Join(t.TempDir(), "capture")}
	l.serverAddr = netip.AddrPortFrom(l.B.IPv4, 7471)

	args := append([]string{"-i", l.A.Name, "-Z", "root", "-U", "-B", "16384", "-w", l.file}, tcpdumpArgs...)
	if cfg.PerPacket { // otherwise each slot of its ring would need room for a train
		args = append(args, "--immediate-mode", "-s", "1600")
	}
	r, w, err := os.Pipe()
	l.check(err)
	t.Cleanup(func() { r.Close() })
	cmd := exec.Command(tcpdump, args...)
	cmd.Stderr = w
	l.A.Start(cmd)
	w.Close()
	var said string
	for lines := bufio.NewScanner(r); !strings.Contains(said, "listening on"); said += lines.Text() {
		if !lines.Scan() {
			testnet.Skip(t, "tcpdump cannot capture here: %s", said)
		}
	}
	return l
}

func (l *lab) check(err error) {
	l.Helper()
	if err != nil {
		l.Fatal(err)
	}
}

func (l *lab) open(h *testnet.Host, cfg rxd.Config) (e *rxd.Endpoint) {
	var err error
	cfg.Spin = -1
	h.Do(func() { e, err = rxd.Open(cfg) })
	l.check(err)
	l.Cleanup(func() { e.Close() })
	return e
}

func (l *lab) startServer(cfg rxd.Config) {
	cfg.Addr = l.serverAddr.String()
	l.server = l.open(l.B, cfg)
}

func (l *lab) startClient(cfg rxd.Config) {
	var err error
	l.client = l.open(l.A, cfg)
	l.to, err = l.client.AV().Insert(l.serverAddr)
	l.check(err)
}

func (l *lab) start(cfg rxd.Config) {
	l.startServer(cfg)
	l.startClient(cfg)
}

// post posts n sends or receives of size bytes.
func (l *lab) post(e *rxd.Endpoint, op rxd.Op, n, size int) {
	for range n {
		op.Buf = make([]byte, size)
		_, err := e.Post(op)
		l.check(err)
	}
}

func (l *lab) send(n, size int)    { l.post(l.client, rxd.Op{Kind: rxd.OpSend, Peer: l.to}, n, size) }
func (l *lab) receive(n, size int) { l.post(l.server, rxd.Op{Kind: rxd.OpRecv}, n, size) }

// await waits for n messages to complete at both ends.
func (l *lab) await(n int) {
	for _, q := range []*cq.Queue{l.server.RxCQ(), l.client.TxCQ()} {
		for range n {
			var entry [1]cq.Entry
			_, err := q.Wait(l.ctx, entry[:])
			l.check(errors.Join(err, entry[0].Err))
		}
	}
}

func (l *lab) transfer(n, size int) {
	l.receive(n, size)
	l.send(n, size)
	l.await(n)
}

func (l *lab) sendFails(size int) {
	l.Helper()
	if l.client.Send(l.ctx, l.to, make([]byte, size)) == nil {
		l.Fatal("the send succeeded")
	}
}

// until waits for a condition on the client's statistics.
func (l *lab) until(done func(rxd.Stats) bool) {
	for !done(l.client.Stats()) {
		l.check(l.ctx.Err())
		time.Sleep(5 * time.Millisecond)
	}
}

// report closes the client, and returns the flow once tcpdump has written all of it.
func (l *lab) report() *flow.Report {
	l.client.Close()
	const marker = "the end of the capture"
	var conn net.Conn
	var err error
	l.A.Do(func() { conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(l.B.IPv4, 9))) })
	l.check(err)
	defer conn.Close()
	_, err = conn.Write([]byte(marker))
	l.check(err)
	var file []byte
	for ; !bytes.Contains(file, []byte(marker)); time.Sleep(20 * time.Millisecond) {
		file, err = os.ReadFile(l.file)
		l.check(errors.Join(err, l.ctx.Err()))
	}
	return l.analyze(file)
}

func (l *lab) analyze(file []byte) *flow.Report {
	d, err := decode.NewDecoder(decode.Options{Keys: l.keys}, pcap.File{Reader: bytes.NewReader(file)})
	a := flow.NewAnalyzer(false)
	for err == nil {
		var p *decode.Packet
		p, err = d.Next()
		if err == nil {
			l.check(p.Err)
			a.Add(p)
		}
	}
	reports := a.Finish(d.Totals().Duration)
	if !errors.Is(err, io.EOF) || len(reports) != 1 {
		l.Fatalf("the capture ends with %v and has %d flows, want 1:\n%v", err, len(reports), reports)
	}
	l.Logf("%v\nwarnings: %q", reports[0], append(d.Warnings(), a.Warnings()...))
	return reports[0]
}

func (l *lab) datagrams(file []byte) (all []dt.Datagram) {
	r, err := capture.NewReader(bytes.NewReader(file))
	l.check(err)
	for {
		d, err := r.Next()
		if errors.Is(err, io.EOF) {
			return all
		}
		l.check(err)
		all = append(all, dt.Datagram{At: d.Time.Sub(dt.Epoch), Src: d.Src, Dst: d.Dst, Data: bytes.Clone(d.Data)})
	}
}

// want checks for a finding, and that the decoder counts resends as the client did.
func (l *lab) want(kind flow.Kind, text string) *flow.Report {
	l.Helper()
	r := l.report()
	if d, want := r.Directions[0], l.client.Stats().Retransmits; d.Opaque == 0 && d.Resends != want {
		l.Errorf("the decoder counts %d resends, and the endpoint %d", d.Resends, want)
	}
	for _, f := range r.Findings {
		if f.Kind == kind && strings.Contains(f.Text, text) {
			return r
		}
	}
	l.Errorf("no finding of kind %q has %q", kind, text)
	return r
}

var (
	perPacket = testnet.Config{PerPacket: true}
	routed    = testnet.Config{PerPacket: true, Middle: true}
	libfabric = rxd.Config{Wire: rxd.Libfabric}
	secret    = bytes.Repeat([]byte{7}, rxd.SecretLen)
)

const patience = time.Second // a PeerTimeout, and well over the decoder's thresholds

func TestCleanRunHasNoFindings(t *testing.T) {
	for name, c := range map[string]struct {
		net  testnet.Config
		args []string
		cfg  rxd.Config
	}{
		"packets":            {net: perPacket},
		"trains, any":        {args: []string{"-i", "any"}},
		"libfabric":          {cfg: libfabric},
		"encrypted, key log": {net: perPacket, cfg: rxd.Config{Secret: secret}},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, c.net, c.args...)
			var log, tapped bytes.Buffer
			l.startServer(c.cfg)
			tap := capture.NewTap(nil, &tapped)
			c.cfg.Driver, c.cfg.KeyLog = tap, &log
			l.startClient(c.cfg)
			l.transfer(200, 64)
			l.transfer(20, 5000)
			l.transfer(2, 500_000)
			l.check(l.client.Shutdown(l.ctx))
			l.check(tap.Close())
			var err error
			l.keys, err = decode.ReadKeyLog(&log)
			l.check(err)
			stats := l.client.Stats()
			for _, r := range []*flow.Report{l.report(), l.analyze(tapped.Bytes())} {
				d := r.Directions[0]
				if len(r.Findings) > 0 || d.Messages != 222 || d.Bytes != 1_112_800 || d.RoundTrips == 0 || d.Resends != stats.Retransmits || d.Packets != stats.PacketsSent {
					t.Errorf("want no findings, 222 messages, 1112800 bytes, %d resends and %d packets; got %+v", stats.Retransmits, stats.PacketsSent, d)
				}
			}
			all := l.datagrams(tapped.Bytes())
			for _, start := range []int{1, 2, 3, 4, 5, 8, 20, 50, len(all) / 4, len(all) / 2} {
				if r := l.analyze(dt.File(all[start:])); len(r.Findings) > 0 {
					t.Errorf("a capture begun at packet %d has findings", start)
				}
			}
		})
	}
}

func TestFaultsAreFound(t *testing.T) {
	fault := func(name string, cfg testnet.Config, run func(*lab)) {
		t.Run(name, func(t *testing.T) { run(newLab(t, cfg)) })
	}
	for _, w := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		cfg := rxd.Config{Wire: w, PeerTimeout: patience}
		fault("nobody there, "+w.String(), perPacket, func(l *lab) {
			l.startClient(cfg)
			l.sendFails(1)
			l.want(flow.NeverAnswered, l.serverAddr.String())
			l.want(flow.PortClosed, "its port 7471 is closed")
		})
		fault("partition, "+w.String(), perPacket, func(l *lab) {
			l.start(cfg)
			l.transfer(5, 64)
			l.Partition()
			l.sendFails(64)
			l.want(flow.StoppedAnswering, l.serverAddr.String())
		})
	}
	for name, cfg := range map[string]rxd.Config{"plain": {}, "encrypted": {Secret: secret}, "libfabric": libfabric} {
		fault("restart, "+name, perPacket, func(l *lab) {
			l.start(cfg)
			l.transfer(5, 64)
			crash := l.B.RefuseSends(1) // swallows its goodbye
			l.server.Close()
			crash.Remove()
			l.startServer(cfg)
			l.sendFails(64)
			l.want(flow.Restarted, l.serverAddr.String()+" restarted at")
		})
	}
	fault("wrong secret", perPacket, func(l *lab) {
		l.startServer(rxd.Config{Secret: secret})
		l.startClient(rxd.Config{})
		l.sendFails(1)
		l.want(flow.Refused, "requires a secret")
	})
	fault("outage", perPacket, func(l *lab) {
		l.start(rxd.Config{})
		l.transfer(5, 64)
		outage, before := l.Partition(), l.client.Stats().PacketsSent
		l.receive(1, 64)
		l.send(1, 64)
		for i := range uint64(4) {
			l.until(func(s rxd.Stats) bool { return s.PacketsSent > before+i })
			time.Sleep(100 * time.Millisecond)
			l.send(1, 64)
			l.receive(1, 64)
		}
		outage.Remove()
		l.await(5)
		l.want(flow.Silence, "answered nothing for")
	})
	fault("slow receiver", perPacket, func(l *lab) {
		l.start(rxd.Config{MaxUnexpected: 1})
		l.send(1000, 1000)
		l.until(func(s rxd.Stats) bool { return s.BytesSent > 100_000 })
		time.Sleep(patience / 2)
		l.receive(1000, 1000)
		l.await(1000)
		l.want(flow.CreditStall, "waiting for credit")
	})
	fault("no receive", perPacket, func(l *lab) {
		l.start(rxd.Config{})
		l.transfer(1, 1)
		l.send(1, 200_000)
		time.Sleep(patience / 2)
		l.receive(1, 200_000)
		l.await(1)
		l.want(flow.ReceiveStall, "waiting for a receive")
	})
	for _, w := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		fault("bad key, "+w.String(), perPacket, func(l *lab) {
			l.start(rxd.Config{Wire: w, PeerTimeout: patience})
			if _, err := l.client.Do(l.ctx, rxd.Op{Kind: rxd.OpWrite, Peer: l.to, Key: 1, Buf: make([]byte, 8)}); err == nil {
				l.Fatal("the write succeeded")
			}
			l.want(flow.Rejected, "key")
		})
	}
	fault("bad key, without the extension", perPacket, func(l *lab) {
		l.startServer(libfabric)
		l.startClient(libfabric) // idle: a bare socket plays a peer without our extension
		var conn net.Conn
		var err error
		l.A.Do(func() { conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(l.serverAddr)) })
		l.check(err)
		defer conn.Close()
		l.check(conn.SetDeadline(time.Now().Add(time.Minute)))
		ask := func(p fiwire.Packet) fiwire.Packet {
			buf := make([]byte, fiwire.MaxPacket)
			_, err := conn.Write(p.Append(nil))
			n, readErr := conn.Read(buf)
			l.check(errors.Join(err, readErr, p.Parse(buf[:n])))
			return p
		}
		cts := ask(fiwire.Packet{Type: fiwire.TypeRTS, RTSAddr: 1, Source: conn.LocalAddr().(*net.UDPAddr).AddrPort()})
		ask(fiwire.Packet{
			Type: fiwire.TypeFetch, Peer: uint32(cts.CTSAddr), Size: 8, NumSegs: 3, Datatype: 7, AtomicOp: 2,
			NumTargets: 1, Targets: [fiwire.MaxTargets]wire.Span{{Key: 1, Len: 8}}, Payload: make([]byte, 8),
		})
		l.want(flow.WindowClosed, "bad key")
		l.want(flow.StaleSegments, "several segments")
	})
	fault("small MTU", perPacket, func(l *lab) {
		l.DropAbove(1400)
		l.start(rxd.Config{})
		for stats, _ := l.client.PeerStats(l.to); len(stats.Paths) == 0 || stats.Paths[0].Fallback == ""; stats, _ = l.client.PeerStats(l.to) {
			l.transfer(1, 50_000)
		}
		l.want(flow.MTU, "and those of 13")
	})
	fault("MTU below the base size", perPacket, func(l *lab) {
		l.DropAbove(1000)
		l.start(rxd.Config{PeerTimeout: time.Minute})
		l.transfer(1, 500)
		l.transfer(20, 100_000)
		l.want(flow.MTU, "of them had data")
	})
	fault("MTU below the least size", perPacket, func(l *lab) {
		l.DropAbove(500)
		l.start(rxd.Config{PeerTimeout: patience})
		l.sendFails(20_000)
		l.want(flow.MTU, "no packet of 548 bytes")
	})
	fault("replies blocked", perPacket, func(l *lab) {
		l.From(l.B).Loss(1)
		l.start(rxd.Config{PeerTimeout: 2 * patience})
		l.sendFails(1)
		l.want(flow.RepliesLost, "the same opening")
	})
	fault("MTU falls", perPacket, func(l *lab) {
		l.start(rxd.Config{})
		l.transfer(4, 100_000)
		l.DropAbove(1400)
		l.transfer(4, 100_000)
		l.want(flow.MTU, "of them had data")
	})
	fault("small MTU, libfabric", perPacket, func(l *lab) {
		l.DropAbove(1400)
		l.start(libfabric)
		l.send(1, 2000)
		l.until(func(s rxd.Stats) bool { return s.Retransmits >= 5 })
		l.want(flow.MTU, "packets of 1472 bytes")
	})
	fault("loss", perPacket, func(l *lab) {
		l.start(rxd.Config{})
		l.transfer(1, 1)
		loss := l.From(l.A).Loss(0.05)
		l.transfer(20, 50_000)
		hits := loss.Hits()
		// The last few may have been pure acks, or not yet followed by any ack.
		if lost := int(l.want(flow.Loss, "past the capture point").Directions[0].Lost); lost > hits+5 || lost < hits/2 {
			l.Errorf("the decoder counts %d lost, and the firewall %d", lost, hits)
		}
	})
	fault("loss, libfabric", perPacket, func(l *lab) {
		l.From(l.A).Loss(0.15)
		l.start(libfabric)
		l.transfer(10, 50_000)
		l.want(flow.Resends, "were resends")
	})
	fault("reordering", routed, func(l *lab) {
		l.From(l.A).Shape(testnet.Shape{Reorder: 0.1, ReorderDelay: time.Millisecond})
		l.start(rxd.Config{})
		for range 20 {
			l.transfer(1, 20_000)
			time.Sleep(2 * time.Millisecond) // for the stragglers
		}
		l.want(flow.Reordering, "out of order")
	})
	fault("duplication", routed, func(l *lab) {
		l.From(l.B).Shape(testnet.Shape{Duplicate: 0.5})
		l.start(rxd.Config{})
		for range 50 {
			l.transfer(1, 64)
		}
		l.want(flow.Duplication, "duplicated")
	})
	t.Run("one direction", func(t *testing.T) {
		l := newLab(t, perPacket, "-Q", "out")
		l.start(rxd.Config{})
		l.transfer(20, 5000)
		l.want(flow.OneWay, "only one direction")
	})
}
