package mux

import (
	"errors"
	"io"
	"testing"

	"github.com/udpfab/udpfab/internal/wire"
)

func TestALossDelaysOnlyItsOwnStream(t *testing.T) {
	a, b := newPair(t)
	a.Open(nil).Write([]byte("lost"))
	lost := a.send(1400)
	a.Open(nil).Write([]byte("kept"))
	a.send(1400).arrive()
	if len(b.accepted) != 1 || b.accepted[0].Readable() != 4 {
		t.Fatal("the second stream waits for the first one's packet")
	}
	lost.lose()
	a.settle()
	if len(b.accepted) != 2 || b.accepted[1].Readable() != 4 {
		t.Error("the lost bytes did not come again")
	}
}

func TestSmallWritesPassBulkAndDoNotStarveIt(t *testing.T) {
	a, _ := newPair(t)
	bulk, small := a.Open(nil), a.Open(nil)
	bulk.Write(make([]byte, testWindow))
	a.send(1400)
	small.Write([]byte("ping"))
	if first := a.send(1400).frames.Segments[0]; first.ID != small.id {
		t.Fatalf("the next segment is of stream %d, want the small one's", first.ID)
	}
	before := bulk.Unsent()
	for range 100 {
		a.Open(nil).Write(make([]byte, 2000))
		a.send(1400)
	}
	if bulk.Unsent() == before {
		t.Error("a flood of small streams has stopped the bulk")
	}
}

func TestReadingHalfOfTheWindowRenewsIt(t *testing.T) {
	a, b := newPair(t)
	s := a.Open(nil)
	s.Write(make([]byte, testWindow))
	a.settle()
	reader := b.accepted[0]
	reader.Discard(testWindow/2 - 1)
	if b.HasFrames() {
		t.Fatal("it renews the window before half is read")
	}
	reader.Discard(1)
	lost := b.send(1400)
	if got := lost.frames.Statuses; len(got) != 1 || got[0].Limit != testWindow*3/2 {
		t.Fatalf("it sent %+v, want the limit %d at once", got, testWindow*3/2)
	}
	lost.lose()
	a.settle()
	if s.Room() != testWindow/2 {
		t.Errorf("the writer has room for %d after the status was lost, want %d", s.Room(), testWindow/2)
	}
}

func TestWindowGrowth(t *testing.T) {
	a, b := newPair(t)
	// round has a writer fill a share of its room, and the reader leave some bytes unread.
	round := func(s, reader *Stream, divisor, unread int) {
		s.Lend(zeros[:s.Room()/divisor])
		a.settle()
		reader.Discard(reader.Readable() - unread)
		a.settle()
	}
	open := func() (s, reader *Stream) {
		s = a.Open(nil)
		s.SetLabel(1)
		a.settle()
		return s, b.accepted[len(b.accepted)-1]
	}
	s, reader := open()
	for range 4 {
		round(s, reader, 2, 0)
	}
	if reader.in.window != testWindow {
		t.Errorf("a window that held nobody back grew to %d", reader.in.window)
	}
	for range 4 {
		round(s, reader, 1, 1)
	}
	if reader.in.window != testWindow {
		t.Errorf("a window grew to %d although its reader was behind", reader.in.window)
	}
	for range 10 {
		round(s, reader, 1, 0)
	}
	if reader.in.window != MaxWindow {
		t.Errorf("a window that holds back a quick reader is %d, want %d", reader.in.window, MaxWindow)
	}

	b.engine.Budget.take(windowBudget - MaxWindow + testWindow)
	late, lateReader := open()
	round(late, lateReader, 1, 0)
	if lateReader.in.window != testWindow {
		t.Errorf("a window grew to %d beyond the budget", lateReader.in.window)
	}
	reader.Close()
	round(late, lateReader, 1, 0)
	if lateReader.in.window != 2*testWindow {
		t.Errorf("a window is %d after another gave its growth back, want it doubled", lateReader.in.window)
	}
}

var zeros = make([]byte, MaxWindow)

func TestWaitingBytesTakeAtMostFourTimesTheirSize(t *testing.T) {
	for _, size := range []int{17, 65, 4200, 33_000, 70_000} {
		a, _ := newPair(t)
		s := a.Open(nil)
		for range 200 {
			s.Write(zeros[:size])
			held := 0
			for i := range s.out.pieces.Len() {
				held += cap(s.out.pieces.At(i).data)
			}
			if held > 4*int(s.out.end) {
				t.Fatalf("%d bytes in writes of %d take %d", s.out.end, size, held)
			}
		}
	}
}

func TestUnseen(t *testing.T) {
	a, b := newPair(t)
	arrived, lost, unsent := a.Open(nil), a.Open(nil), a.Open(nil)
	arrived.Write([]byte{1})
	a.send(1400).arrive()
	lost.Write([]byte{1})
	a.send(1400)
	unsent.Write([]byte{1})
	if arrived.Unseen() || lost.Unseen() || !unsent.Unseen() {
		t.Error("before a goodbye, exactly what has not left must be unseen")
	}
	a.PeerUnseen = b.Unseen()
	a.Fail(io.ErrClosedPipe)
	if arrived.Unseen() || !lost.Unseen() || !unsent.Unseen() {
		t.Error("after a goodbye, exactly what has not arrived must be unseen")
	}
}

func TestViolations(t *testing.T) {
	one := []byte{1}
	for want, frames := range map[error]wire.Frames{
		errNeverOpened:  {Statuses: []wire.StreamStatus{{ID: 1}}},
		errBeyondWindow: {Segments: []wire.Segment{{Offset: testWindow, Len: 1, Data: one}}},
		errBeyondEnd:    {Segments: []wire.Segment{{Offset: 5, Len: 1, Data: one}, {Offset: 3, Fin: true}}},
	} {
		if a, _ := newPair(t); !errors.Is(a.Receive(&frames), want) {
			t.Errorf("%+v is not %q", frames, want)
		}
	}
	var gaps, numbers wire.Frames
	for i := range uint64(maxGaps + 2) {
		gaps.Segments = append(gaps.Segments, wire.Segment{Offset: 2 * i, Len: 1, Data: one})
		numbers.Statuses = append(numbers.Statuses, wire.StreamStatus{ID: wire.StreamID(4 * i)})
	}
	a, b := newPair(t)
	if !errors.Is(a.Receive(&gaps), errTooManyGaps) || !errors.Is(b.Receive(&numbers), errTooMany) {
		t.Error("a peer can leave any number of gaps")
	}
}

// FuzzFrames gives a set whatever parses, and has a reader and a writer use its streams meanwhile.
func FuzzFrames(f *testing.F) {
	f.Add([]byte("\x18\x00\x00\x01\x00a"), []byte("\x19\x05\x00\x01\x00b\x21\x01\x00\x01\x09"))
	f.Add([]byte("\x26\x00\x80\x80\x10\x07"), []byte("\x21\x00\x03\x00\x80\x01\x18\x7f\x00\x01\x00c"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		a, _ := newPair(t)
		a.Open(nil).Write(zeros[:3000])
		for _, body := range [][]byte{first, second, first} {
			if p := a.send(1400); p != nil {
				p.ack()
			}
			var frames wire.Frames
			if frames.Parse(body) != nil || a.Receive(&frames) != nil {
				break
			}
			for s := range a.All {
				s.Unpost()
				s.Post(make([]byte, 2))
				s.Write([]byte{1})
			}
		}
		a.Fail(io.ErrClosedPipe)
		for s := a.all.First(); s != nil; s = a.all.First() {
			s.Close()
			if !s.Done() {
				t.Fatal("a stream outlasts its session and its owner")
			}
		}
	})
}

func TestALostBlockedStatusStillGrowsTheWindow(t *testing.T) {
	for _, overtaken := range []bool{false, true} {
		a, b := newPair(t)
		s := a.Open(nil)
		s.Lend(zeros[:testWindow])
		for p := a.send(1400); p != nil; p = a.send(1400) {
			if len(p.frames.Statuses) == 0 {
				p.arrive()
				p.ack()
				continue
			}
			if overtaken {
				s.SetLabel(1)
				a.settle()
			}
			p.lose()
			a.settle()
		}
		reader := b.accepted[0]
		reader.Discard(reader.Readable())
		if reader.in.window != 2*testWindow {
			t.Errorf("overtaken %v: the window is %d, want it doubled", overtaken, reader.in.window)
		}
	}
}
