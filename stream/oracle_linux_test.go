package stream

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

// TestTCPIsTheOracle runs each random program on Linux's TCP and on this package, and wants
// the same of every step. No step depends on how long bytes take to arrive.
func TestTCPIsTheOracle(t *testing.T) {
	tcp, ours := must(net.Listen("tcp", "127.0.0.1:0")), must(Listen("127.0.0.1:0"))
	t.Cleanup(func() { _ = Shutdown(t.Context()) }) // Its losses were meant.
	defer tcp.Close()
	for seed := range uint64(300) {
		want := runProgram(seed, must(net.Dial("tcp", tcp.Addr().String())), must(tcp.Accept()))
		got := runProgram(seed, must(Dial(patient(t), ours.Addr().String())), must(ours.Accept()))
		for i := range want {
			if got[i] != want[i] {
				t.Errorf("seed %d: after\n%s\ngot  %s\nwant %s", seed, strings.Join(want[:i], "\n"), got[i], want[i])
				break
			}
		}
	}
}

// A side is one end of a connection, and what its program has done. The next step
// depends only on that, and never on a result.
type side struct {
	net.Conn
	name string
	peer *side

	unread     []byte // that the peer has written
	arrives    bool   // Those came in one packet, so all have arrived if one has.
	arrived    bool
	halfClosed bool
	closed     bool
	reset      bool // It has closed in a way that resets.
	failed     bool // It has been told of a reset, which TCP does only once.
	unwanted   bool // It has written after the peer closed.
}

type program struct {
	*rand.Rand
	seen []string
}

func runProgram(seed uint64, client, server net.Conn) []string {
	p := &program{Rand: rand.New(rand.NewPCG(seed, 0))}
	sides := [2]*side{{Conn: client, name: "client"}, {Conn: server, name: "server"}}
	sides[0].peer, sides[1].peer = sides[1], sides[0]
	steps := []func(*side){
		p.write, p.write, p.write, p.read, p.read, p.read, p.readToEnd, p.bulk,
		p.overdue, p.emptyCalls, p.closeWrite, p.close, p.abort,
	}
	for range 5 + p.IntN(25) {
		s := sides[p.IntN(2)]
		_ = errors.Join(s.SetDeadline(time.Now().Add(patience)), s.peer.SetDeadline(time.Now().Add(patience)))
		if s.closed {
			p.useClosed(s)
		} else {
			steps[p.IntN(len(steps))](s)
		}
	}
	for _, s := range sides {
		if !s.closed {
			p.readToEnd(s)
			p.close(s)
		}
	}
	return p.seen
}

func (p *program) note(s *side, step string, n int, err error) {
	p.seen = append(p.seen, fmt.Sprintf("%s: %s: %d, %s", s.name, step, n, classify(err)))
}

// classify returns all that a program may tell of an error.
func classify(err error) string {
	opErr, ok := err.(*net.OpError) //nolint:errorlint // Programs assert the type.
	if !ok {
		return fmt.Sprint(err)
	}
	for _, kind := range []error{os.ErrDeadlineExceeded, net.ErrClosed, syscall.EPIPE, syscall.ECONNRESET} {
		if errors.Is(err, kind) {
			return fmt.Sprintf("%s: %v, timeout %v", opErr.Op, kind, opErr.Timeout())
		}
	}
	return err.Error()
}

func (p *program) bytes(most int) []byte { return randomBytes(byte(p.Uint32()), 1+p.IntN(most)) }

func (p *program) write(s *side) {
	data := p.bytes([]int{10, 500, 8000}[p.IntN(3)])
	switch peer := s.peer; {
	case peer.closed && !s.halfClosed:
		p.writeUnwanted(s)
	case peer.closed:
	case len(peer.unread) < 24<<10: // TCP is sure to have room.
		n, err := s.Write(data)
		p.note(s, "write", n, err)
		if !s.halfClosed {
			peer.arrives, peer.arrived = len(peer.unread) == 0 && len(data) <= 500, false
			peer.unread = append(peer.unread, data...)
		}
	}
}

// writeUnwanted writes to a peer that has closed, until that fails.
func (p *program) writeUnwanted(s *side) {
	p.take(s, len(s.unread))
	err := writeError(s)
	if !s.peer.reset && !s.unwanted {
		p.note(s, "the first write after the peer's Close", 0, err)
	}
	for ; err == nil; err = writeError(s) {
		time.Sleep(100 * time.Microsecond)
	}
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) { // TCP gives one, and then the other.
		err = errors.New("broken")
	}
	p.note(s, "write until it fails", 0, err)
	s.unwanted, s.failed = true, s.peer.reset
}

func (p *program) read(s *side) {
	if len(s.unread) == 0 {
		p.readToEnd(s)
	} else {
		p.take(s, 1+p.IntN(len(s.unread)))
	}
}

// take reads so many of the bytes that the peer has written.
func (p *program) take(s *side, count int) {
	if count == 0 {
		return
	}
	got := make([]byte, count)
	n, err := io.ReadFull(s, got)
	p.note(s, fmt.Sprint("read, intact ", bytes.Equal(got, s.unread[:count])), n, err)
	s.unread, s.arrived = s.unread[count:], s.arrives
}

// readToEnd reads all that there is, and what follows.
func (p *program) readToEnd(s *side) {
	p.take(s, len(s.unread))
	if s.failed {
		return
	}
	if !s.peer.closed && !s.peer.halfClosed {
		_ = s.SetReadDeadline(time.Now().Add(time.Millisecond))
	}
	n, err := s.Read(make([]byte, 1))
	p.note(s, "read on", n, err)
	s.failed = s.peer.reset
}

// bulk writes more than a window while the peer reads.
func (p *program) bulk(s *side) {
	if s.halfClosed || s.peer.closed {
		return
	}
	data, n, done := p.bytes(1<<20), 0, make(chan error)
	s.peer.unread = append(s.peer.unread, data...)
	go func() {
		var err error
		n, err = s.Write(data)
		done <- err
	}()
	p.take(s.peer, len(s.peer.unread))
	err := <-done
	p.note(s, "bulk write", n, err)
}

func (p *program) overdue(s *side) {
	p.note(s, "set a past deadline", 0, s.SetDeadline(time.Now().Add(-time.Duration(p.IntN(2))*time.Hour)))
	n, err := s.Read(make([]byte, 1))
	p.note(s, "overdue read", n, err)
	n, err = s.Write([]byte{1})
	p.note(s, "overdue write", n, err)
	n, err = s.Read(nil)
	p.note(s, "overdue empty read", n, err)
}

func (p *program) emptyCalls(s *side) {
	n, err := s.Read(nil)
	p.note(s, "empty read", n, err)
	if !s.peer.closed {
		n, err = s.Write(nil)
		p.note(s, "empty write", n, err)
	}
}

func (p *program) closeWrite(s *side) {
	// Once both directions have ended, TCP has no connection to shut down.
	if !s.peer.closed && (!s.halfClosed || !s.peer.halfClosed) {
		p.note(s, "CloseWrite", 0, s.Conn.(interface{ CloseWrite() error }).CloseWrite())
		s.halfClosed = true
	}
}

func (p *program) close(s *side) {
	if !s.arrived {
		p.take(s, len(s.unread))
	}
	if s.reset = s.reset || len(s.unread) > 0; s.reset && s.halfClosed && !s.peer.closed {
		p.readToEnd(s.peer) // A reset may overtake the end.
	}
	blocked := make(chan error, 1)
	readsMeanwhile := len(s.unread) == 0 && !s.peer.closed && !s.peer.halfClosed && p.IntN(2) == 0
	if readsMeanwhile {
		_ = s.SetReadDeadline(time.Time{})
		go func() { blocked <- readError(s) }()
		time.Sleep(100 * time.Microsecond)
	}
	err := s.Close()
	s.closed = true
	// This is the one difference that is meant: our Close reports bytes that the peer did not take.
	if _, isTCP := s.Conn.(*net.TCPConn); s.unwanted && !isTCP {
		switch {
		case errors.Is(err, syscall.EPIPE):
			err = nil
		case err == nil && !s.peer.reset && !s.reset:
			err = errors.New("no loss is reported")
		}
	}
	p.note(s, fmt.Sprint("Close, resetting ", s.reset), 0, err)
	if readsMeanwhile {
		p.note(s, "a read that was blocked", 0, <-blocked)
	}
}

// abort closes after SetLinger(0), which drops any bytes that are on their way.
func (p *program) abort(s *side) {
	if !s.peer.closed {
		p.take(s.peer, len(s.peer.unread))
	}
	p.take(s, len(s.unread))
	err := errors.ErrUnsupported
	if c, ok := s.Conn.(interface{ SetLinger(int) error }); ok {
		err = c.SetLinger(0)
	}
	p.note(s, "SetLinger(0)", 0, err)
	s.reset = true
	p.close(s)
}

func (p *program) useClosed(s *side) {
	calls := []func() error{
		s.Close,
		func() error { return readError(s) },
		func() error { return writeError(s) },
		func() error { return s.SetDeadline(time.Time{}) },
		s.Conn.(interface{ CloseWrite() error }).CloseWrite,
	}
	p.note(s, "a call after Close", 0, calls[p.IntN(len(calls))]())
}
