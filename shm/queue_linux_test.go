package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func TestQueueKeepsOrderAndFewChunks(t *testing.T) {
	mem := make(memory, queueSize)
	w, r := newWriter(mem), reader{mem: mem}
	rng, source := rand.New(rand.NewPCG(1, 1)), linktest.Pattern(1, 2*maxTrain)
	for range 2000 {
		var want [][]byte
		for range rng.IntN(4) {
			size := []int{1, 56, 57, 1 + rng.IntN(maxTrain), maxTrain}[rng.IntN(5)]
			room, err := w.reserve(size)
			if len(room) < size {
				t.Fatalf("reserve(%d) = %d bytes, %v", size, len(room), err)
			}
			if rng.IntN(8) > 0 {
				want = append(want, source[rng.IntN(maxTrain):][:rng.IntN(len(room)+1)])
				w.commit(copy(room, want[len(want)-1]), size, udpx.ECT0)
			}
		}
		r.release()
		if r.backlog() != uint64(len(want)) {
			t.Fatalf("backlog = %d, want %d", r.backlog(), len(want))
		}
		for _, data := range want {
			var p udpx.Packet
			if err := r.next(&p); err != nil || !bytes.Equal(p.Data, data) {
				t.Fatalf("got %d bytes, %v; want %d", len(p.Data), err, len(data))
			}
		}
	}
	if used := chunks - len(w.free); !bytes.Equal(mem[chunkStart(10):], make([]byte, (chunks-10)*chunkSize)) {
		t.Errorf("a short backlog touched more than 10 chunks; %d are in use", used)
	}
}

func FuzzReader(f *testing.F) {
	for _, w := range []word{trainWord(5, 5, 0), trainWord(maxTrain+1, 1, 0), trainWord(5, 0, 0), jumpBit, jumpBit | chunks, jumpBit | (chunks - 1)} {
		f.Add(binary.NativeEndian.AppendUint64(nil, uint64(w)))
	}
	mem := make(memory, queueSize)
	f.Fuzz(func(t *testing.T, words []byte) {
		r := reader{mem: mem}
		for ; len(words) >= wordSize; words = words[wordSize:] {
			copy(mem[chunkStart(r.chunk)+r.offset:], words[:wordSize])
			var p udpx.Packet
			if r.next(&p) != nil {
				return
			}
			if len(p.Data) > maxTrain || p.Segment > len(p.Data) || p.ECN > udpx.CE || r.offset > chunkData {
				t.Fatalf("%d bytes, segment %d, ECN %d, offset %d", len(p.Data), p.Segment, p.ECN, r.offset)
			}
		}
	})
}

func FuzzHello(f *testing.F) {
	f.Add([]byte("127.0.0.1:9 127.0.0.1"))
	f.Add([]byte("[fe80::1%eth0]:9 fe80::2%eth0"))
	f.Fuzz(func(t *testing.T, hello []byte) {
		if r, err := parseHello(hello); err == nil {
			if again, err := parseHello(formatHello(r)); err != nil || again != r {
				t.Fatalf("%+v comes back as %+v, %v", r, again, err)
			}
		}
	})
}

func openLink(t *testing.T) *link {
	return linktest.Open(t, Driver{Only: true}, linktest.On("127.0.0.1")).(*link)
}

func TestDamagedQueueIsReplaced(t *testing.T) {
	for name, damage := range map[string]func(*writer){
		"count runs ahead": func(w *writer) { w.mem.header().written.Add(1 << 40) },
		"count runs back":  func(w *writer) { w.mem.header().written.Store(0) },
		"too long":         func(w *writer) { w.commit(65535, 1, 0) },
		"jump outside": func(w *writer) {
			*w.mem.word(chunkStart(0) + w.offset) = uint64(jumpBit | 1000)
			w.mem.header().written.Add(1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := openLink(t), openLink(t)
			linktest.Send(t, a, linktest.To(b), []byte("one"))
			linktest.Recv(t, b, 1)
			damage(&a.tx.chosen.out.writer)
			linktest.Until(t, "both sides to drop the queue", func() bool {
				linktest.Quiet(t, b)
				linktest.Poll(t, a)
				return b.damaged == 1 && len(a.tx.byFD) == 0
			})
			linktest.Send(t, a, linktest.To(b), []byte("two"))
			linktest.Recv(t, b, 1)
		})
	}
}

func TestWriterChecksReleases(t *testing.T) {
	a, b := openLink(t), openLink(t)
	linktest.Send(t, a, linktest.To(b), []byte("one"))
	a.tx.chosen.out.mem.header().released.Store(1)
	linktest.Queue(a, linktest.To(b), make([]byte, maxTrain), maxTrain, udpx.Train{})
	if f := linktest.Flush(t, a); len(f) != 1 || !errors.Is(f[0].Err, errCorrupt) {
		t.Errorf("failures: %v", f)
	}
}

func TestBadHelloIsRefused(t *testing.T) {
	testnet.CheckDescriptors(t)
	l := openLink(t)
	good := formatHello(udpx.Route{Peer: l.tx.local, Local: l.tx.local.Addr()})
	for i, c := range []struct {
		hello        []byte
		size         int64
		seals, files int
	}{
		{good, queueSize, 0, 1},
		{good, queueSize / 2, seals, 1},
		{good, queueSize, seals | unix.F_SEAL_WRITE, 1},
		{good, queueSize, seals, 0},
		{good, queueSize, seals, 2},
		{[]byte("nonsense"), queueSize, seals, 1},
		{formatHello(udpx.Route{Peer: l.tx.local, Local: netip.IPv4Unspecified()}), queueSize, seals, 1},
	} {
		fd, err := connect(l.tx.local, 0)
		file, err2 := unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING)
		err3 := unix.Ftruncate(file, c.size)
		_, err4 := unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, c.seals)
		err5 := unix.Sendmsg(fd, c.hello, unix.UnixRights([]int{file, file}[:c.files]...), nil, 0)
		if err := errors.Join(err, err2, err3, err4, err5, unix.Close(file), unix.Close(fd)); err != nil {
			t.Fatal(err)
		}
		linktest.Until(t, "the hello to be refused", func() bool {
			linktest.Poll(t, l)
			return l.damaged == uint64(i+1) && len(l.rx.byFD) == 0
		})
	}
}
