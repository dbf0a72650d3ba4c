//go:build !windows

package layers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

func TestStreamModel(t *testing.T) {
	runModel(t, 2*time.Minute, func(w *world) model { return &streamModel{world: w} },
		"read to the end", "read was cut", "Close succeeded", "Close reported a loss", "Shutdown reported a loss",
		"dial failed", "deadline passed", "outlasted an outage")
}

type streamModel struct {
	*world
	ends  []*end // The world's lock guards these.
	dials []failedDial
}

type failedDial struct {
	from *process
	to   *node
	span
	err error
}

// An end is one side of a connection, and all that it has seen.
type end struct {
	*stream.Conn
	process *process
	far     *node
	dialled bool
	name    string // the client's address and the server's

	// The world's lock guards the rest.
	span                    // from the dial or Accept until the last call has returned
	written, read           int
	writeErr, readErr       error
	writeErrAt, readErrAt   time.Duration
	halfClosedAt, closingAt time.Duration
	closedAt                time.Duration
	closeErr                error
	aborted                 bool // It was closed after SetLinger(0).
}

func (e *end) String() string {
	return fmt.Sprintf("%s's end of %s", e.process.node.name, e.name)
}

// payload returns the bytes that the dialling side writes, or those of the other.
func (e *end) payload(ofDialler bool) []byte {
	return noise[crc32.ChecksumIEEE(fmt.Append(nil, e.name, ofDialler))%(1<<20):]
}

func (m *streamModel) open(p *process, cfg rxd.Config) {
	t := must(stream.Open(cfg))
	p.service = t
	ln, d := must(t.Listen()), m.fork()
	go func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				return
			}
			from := c.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
			e := &end{Conn: c.(*stream.Conn), process: p, name: fmt.Sprint(c.RemoteAddr(), ">", c.LocalAddr())}
			e.far = m.nodes[slices.IndexFunc(m.nodes, func(n *node) bool { return n.sim.Addr() == from })]
			e.from = m.elapsed()
			d := d.fork()
			m.spawn(e.String(), func() { m.use(e, d) })
		}
	}()
}

func (m *streamModel) begin(from *process, to *node) {
	d := m.fork()
	m.spawn("a dial of "+from.node.name+", or its connection", func() {
		from.node.awaitResume()
		limit := time.Hour
		if d.chance(0.1) {
			limit = d.between(m.delay, 20*m.delay)
		}
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		start := m.elapsed()
		m.logf("%s dials %s", from.node.name, to.name)
		c, err := from.service.(*stream.Transport).Dial(ctx, to.addr().String())
		if took := m.elapsed() - start; took > min(limit, m.timeout) {
			m.failf("a dial took %v", took)
		}
		if err != nil {
			m.logf("%s: %v", from.node.name, err)
			m.count("dial failed")
			if ctx.Err() == nil {
				m.note(func() { m.dials = append(m.dials, failedDial{from, to, span{start, m.elapsed()}, err}) })
			}
			return
		}
		e := &end{Conn: c.(*stream.Conn), process: from, far: to, dialled: true, name: fmt.Sprint(c.LocalAddr(), ">", c.RemoteAddr())}
		e.from = start
		m.use(e, d)
	})
}

// use reads and writes side by side, and closes in one of the ways that programs do.
func (m *streamModel) use(e *end, d dice) {
	e.halfClosedAt, e.closingAt = forever, forever
	m.note(func() { m.ends = append(m.ends, e) })
	m.logf("%v opens", e)
	if d.chance(0.2) {
		_ = e.SetReadBuffer(d.size(1 << 20)) // These fail only if the process is leaving.
	}
	_ = e.SetNoDelay(d.chance(0.9))
	var reader, writer sync.WaitGroup
	readDice, writeDice, style := d.fork(), d.fork(), d.IntN(10)
	if style > 0 || d.chance(0.5) {
		reader.Go(func() { m.read(e, readDice) })
	}
	writer.Go(func() { m.write(e, writeDice) })
	switch {
	case style < 2: // in the middle of everything
		time.Sleep(d.between(m.delay/4, 200*m.delay))
	case style < 5: // as soon as all is written
		writer.Wait()
	case style < 6 && !e.dialled: // once the client has finished
		writer.Wait()
		reader.Wait()
	default:
		writer.Wait()
		m.note(func() { e.halfClosedAt = m.elapsed() })
		m.logf("%v: CloseWrite: %v", e, e.CloseWrite())
		reader.Wait()
	}
	m.close(e, d)
	reader.Wait()
	writer.Wait()
	m.note(func() { e.to = m.elapsed() })
}

func (m *streamModel) close(e *end, d dice) {
	e.process.node.awaitResume()
	linger, start := pick(d, -1, -1, -1, -1, -1, -1, 0, 5), m.elapsed()
	_ = e.SetLinger(linger)
	m.note(func() { e.closingAt, e.aborted = start, linger == 0 })
	m.logf("%v closes, linger %d", e, linger)
	err := e.Close()
	m.logf("%v has closed: %v", e, err)
	m.note(func() { e.closedAt, e.closeErr = m.elapsed(), err })
	if took := m.elapsed() - start; took > m.timeout || linger >= 0 && took > time.Duration(linger)*time.Second {
		m.failf("%v: Close took %v", e, took)
	}
	if err == nil && d.chance(0.04) {
		m.end(e.process, true) // It exits.
	}
}

// call makes one read or write, perhaps after a rest and with a deadline. It hides a timeout that was due.
func (m *streamModel) call(e *end, d dice, setDeadline func(time.Time) error, f func() (int, error)) (int, error) {
	if d.chance(0.1) {
		time.Sleep(d.between(m.delay/4, pick(d, 20*m.delay, 20*m.delay, 20*m.delay, 2*m.timeout)))
	}
	e.process.node.awaitResume()
	var deadline time.Time
	if d.chance(0.2) {
		deadline = time.Now().Add(d.between(m.delay/4, 20*m.delay))
	}
	_ = setDeadline(deadline) // If it is closed, f says so.
	n, err := f()
	timedOut := errors.Is(err, os.ErrDeadlineExceeded)
	if timedOut && !time.Now().Equal(deadline) || !deadline.IsZero() && time.Now().After(deadline) {
		m.failf("%v: a call returned %v, %v after its deadline", e, err, time.Since(deadline))
	}
	if timedOut {
		m.count("deadline passed")
		return n, nil
	}
	return n, err
}

func (m *streamModel) write(e *end, d dice) {
	data, most := e.payload(e.dialled), pick(d, 100, 20_000, 20_000, 700_000)
	for range d.IntN(8) {
		part := bytes.Clone(data[:d.size(most)])
		n, err := m.call(e, d, e.SetWriteDeadline, func() (int, error) { return e.Write(part) })
		clear(part)
		data = data[n:]
		m.logf("%v wrote %d of %d: %v", e, n, len(part), err)
		m.note(func() {
			e.written += n
			e.writeErr, e.writeErrAt = err, m.elapsed()
		})
		if err != nil {
			return
		}
	}
}

func (m *streamModel) read(e *end, d dice) {
	want, buf := e.payload(!e.dialled), make([]byte, 100_000)
	for total := 0; ; {
		n, err := m.call(e, d, e.SetReadDeadline, func() (int, error) { return e.Read(buf[:max(1, d.size(len(buf)), total/8%len(buf))]) })
		if !bytes.Equal(buf[:n], want[total:][:n]) {
			m.failf("%v read wrong bytes from %d on", e, total)
		}
		total += n
		m.note(func() { e.read, e.readErr, e.readErrAt = total, err, m.elapsed() })
		if err != nil {
			m.logf("%v read %d: %v", e, total, err)
			return
		}
	}
}

func (m *streamModel) check() {
	for _, d := range m.dials {
		asked := span{d.span.from - 50*m.delay, d.span.to}
		if d.from.leftAt > asked.to && !m.mayBeRefused(d.from.node, d.to, d.span) && !m.hadOutage(d.from.node, d.to, asked, true) {
			m.failf("%s's dial at %v failed without cause: %v", d.from.node.name, d.span.from, d.err)
		}
	}
	for _, e := range m.ends {
		peer, ambiguous := m.peerOf(e)
		switch {
		case ambiguous:
		case peer != nil:
			m.checkReader(e, peer)
			m.checkWriter(e, peer)
		case e.read > 0 || errors.Is(e.readErr, io.EOF) && !e.far.wasAway(e.span):
			m.failf("%v read %d bytes and then %v, from nobody", e, e.read, e.readErr)
		case e.dialled && !e.far.wasAway(e.span):
			m.failf("%v was never accepted", e)
		}
	}
	for _, n := range m.nodes {
		for _, p := range n.past {
			if p.shutdownErr != nil {
				m.count("Shutdown reported a loss")
				m.checkShutdownError(p)
			}
		}
	}
}

// peerOf returns the other end, if a program has had it. An address may be used again
// once it is free, and the ends that have had it cannot be told apart.
func (m *streamModel) peerOf(e *end) (peer *end, ambiguous bool) {
	for _, other := range m.ends {
		switch {
		case other == e || other.name != e.name:
		case other.dialled == e.dialled:
			ambiguous = true
			if !e.dialled && e.process == other.process && e.from < other.from && other.from < e.letGoAt() {
				m.failf("two connections have the addresses of %v", e)
			}
		default:
			ambiguous = ambiguous || peer != nil
			peer = other
		}
	}
	return peer, ambiguous
}

// letGoAt returns when the end began to close, by itself or with its process.
func (e *end) letGoAt() time.Duration { return min(e.closingAt, e.process.leftAt) }

// mayBeSevered reports whether the connection's session had a reason to fail by some time.
func (m *streamModel) mayBeSevered(e, peer *end, at time.Duration) bool {
	left := func(p *process) bool {
		// Shutdown does not wait long for a silent peer that has all its bytes.
		return p.leftAt <= at && (p.abrupt || m.hadOutage(p.node, p.node, span{p.leftAt, p.life.to}, false) ||
			m.hadOutage(e.process.node, e.far, span{p.leftAt, p.life.to}, false))
	}
	return left(e.process) || left(peer.process) || m.hadOutage(e.process.node, e.far, span{min(e.from, peer.from), at}, true)
}

func (m *streamModel) checkReader(e, peer *end) {
	if e.read > peer.written {
		m.failf("%v read %d bytes of %d", e, e.read, peer.written)
	}
	switch err, at := e.readErr, e.readErrAt; {
	case err == nil:
	case errors.Is(err, net.ErrClosed):
		if e.letGoAt() > at {
			m.failf("%v is open, and read: %v", e, err)
		}
	case err == io.EOF: //nolint:errorlint // It must not be wrapped.
		m.count("read to the end")
		if m.hadOutage(e.process.node, e.far, span{e.from, at}, false) && at-e.from > time.Minute {
			m.count("outlasted an outage")
		}
		closedCleanly := peer.closingAt <= at && !peer.aborted || peer.process.leftAt <= at && (peer.process.shutdownErr != nil || !peer.process.abrupt)
		if e.read < peer.written || peer.halfClosedAt > at && !closedCleanly {
			m.failf("%v got a clean end after %d bytes of %d", e, e.read, peer.written)
		}
	default:
		m.count("read was cut")
		wasReset := peer.letGoAt() <= at && (peer.aborted || peer.read < e.written)
		if !errors.Is(err, syscall.ECONNRESET) || !wasReset && !m.mayBeSevered(e, peer, at) {
			m.failf("%v: a read failed without cause: %v", e, err)
		}
	}
}

func (m *streamModel) checkWriter(e, peer *end) {
	if err, at := e.writeErr, e.writeErrAt; err != nil && min(e.letGoAt(), peer.letGoAt()) > at && !m.mayBeSevered(e, peer, at) {
		m.failf("%v: a write failed without cause: %v", e, err)
	}
	isLost := peer.read < e.written && peer.readErr != nil && !errors.Is(peer.readErr, net.ErrClosed) && !e.aborted
	if p := e.process; isLost && !p.abrupt && p.shutdownErr == nil {
		m.failf("Shutdown returned nil, but %v could read only %d bytes of %d", peer, peer.read, e.written)
	}
	switch err := e.closeErr; {
	case err == nil:
		m.count("Close succeeded")
		if isLost {
			m.failf("%v: Close returned nil, but the peer could read only %d bytes of %d", e, peer.read, e.written)
		}
	case errors.Is(err, net.ErrClosed) && e.process.leftAt <= e.closedAt:
	case errors.Is(err, syscall.ETIMEDOUT):
		if !m.lossy && !m.mayBeSevered(e, peer, e.closedAt) && !m.hadOutage(e.process.node, e.far, span{e.closingAt, e.closedAt}, false) {
			m.failf("%v: Close gave up without cause: %v", e, err)
		}
	default:
		m.count("Close reported a loss")
		if !m.mayHaveLost(e, peer, e.closedAt) {
			m.failf("%v: the peer read %d bytes of %d, but Close returned: %v", e, peer.read, e.written, err)
		}
	}
}

// mayHaveLost reports whether e had a reason, by some time, to doubt that its bytes have arrived.
func (m *streamModel) mayHaveLost(e, peer *end, at time.Duration) bool {
	return e.written > 0 && (peer.read < e.written && peer.letGoAt() <= at || m.mayBeSevered(e, peer, at))
}

func (m *streamModel) checkShutdownError(p *process) {
	if p.abrupt {
		return
	}
	lines := strings.Split(p.shutdownErr.Error(), "\n")
	for _, line := range lines[:min(len(lines), 8)] { // Further losses are only counted.
		explained := slices.ContainsFunc(m.ends, func(e *end) bool {
			peer, ambiguous := m.peerOf(e)
			return e.process == p && strings.Contains(line, fmt.Sprint(e.LocalAddr(), "->", e.RemoteAddr(), ":")) &&
				(peer == nil || ambiguous || m.mayHaveLost(e, peer, p.life.to))
		})
		if !explained {
			m.failf("%s reported a loss that did not happen: %s", p.node.name, line)
		}
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
