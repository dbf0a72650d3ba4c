package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
)

// A Msg is a send or a receive of one datagram.
type Msg struct {
	// Peer is where a send goes. A receive takes a datagram from anyone, and
	// leaves it av.Any.
	Peer av.Addr
	Buf  []byte
	// Bufs gathers or scatters, instead of Buf. The list itself is copied.
	Bufs    [][]byte
	ID      uint64 // echoed in the entry
	Context any    // echoed in the entry
}

var (
	errBothBufs = errors.New("Msg.Buf and Msg.Bufs are both set")
	errRecvPeer = errors.New("Msg.Peer is set, but a receive takes a datagram from anyone")
	errNoPeer   = errors.New("Msg.Peer is av.Any, which names no peer")
)

func (m *Msg) size() int {
	n := len(m.Buf)
	for _, b := range m.Bufs {
		n += len(b)
	}
	return n
}

// A direction is the accounting of sends or of receives. An operation counts
// against the depth from its post until its entry is read.
type direction struct {
	depth    uint64
	accepted uint64
	read     progress.Tally
	entries  progress.Batch[cq.Entry]
}

func (d *direction) complete(id uint64, context any, flags cq.Flags) *cq.Entry {
	entry := d.entries.Add(&d.read)
	entry.ID, entry.Context, entry.Flags = id, context, flags
	return entry
}

// posts is the part of an endpoint that runs posted operations. The engine's
// lock guards it, and the link.
type posts struct {
	engine progress.Engine
	link   Link
	table  *addrtab.Table
	err    error // why no more is accepted: the endpoint closed or the link broke
	stats  Stats
	tx     sends
	rx     receives
}

func (e *Endpoint) startPosts(cfg Config) error {
	txDepth, rxDepth := cmp.Or(cfg.TxDepth, defaultDepth), cmp.Or(cfg.RxDepth, defaultDepth)
	own := cq.New(0)
	e.txCQ, e.rxCQ = cmp.Or(cfg.TxCQ, own), cmp.Or(cfg.RxCQ, own)
	p := &posts{link: e.link, table: (*addrtab.Table)(e.av)}
	p.tx.depth, p.tx.entries.Queue = uint64(txDepth), (*progress.Queue[cq.Entry])(e.txCQ)
	p.rx.depth, p.rx.entries.Queue = uint64(rxDepth), (*progress.Queue[cq.Entry])(e.rxCQ)
	p.tx.maxDatagram, p.tx.onFailure = e.link.Info().MaxDatagram, p.trainFailed

	p.tx.entries.Source, p.rx.entries.Source = &p.engine, &p.engine
	simulation, _ := cfg.Driver.(progress.Simulation)
	if err := p.engine.Start(p, progress.Options{Spin: cfg.Spin, Simulation: simulation}); err != nil {
		return err
	}
	p.tx.entries.Queue.Bind(&p.engine)
	p.rx.entries.Queue.Bind(&p.engine)
	e.posts, e.mu = p, &p.engine
	return nil
}

// admits says why m cannot be posted in a direction, if it cannot.
func (p *posts) admits(d *direction, m *Msg) error {
	switch {
	case p.err != nil:
		return p.err
	case len(m.Buf) > 0 && len(m.Bufs) > 0:
		return errBothBufs
	case d == &p.rx.direction && m.Peer != av.Any:
		return errRecvPeer
	case d.accepted-d.read.Read() >= d.depth:
		return ErrAgain
	}
	return nil
}

// unlock disturbs a parked poller only if a call has left it work.
func (p *posts) unlock(leftWork bool) {
	if leftWork {
		p.engine.UnlockChanged()
	} else {
		p.engine.Unlock()
	}
}

// Poll implements progress.Poller.
func (p *posts) Poll(clock.Instant) bool {
	sent := p.tx.waiting.Len() > 0 && p.flush()
	received := p.receive()
	return sent || received
}

// Arm implements progress.Poller.
func (p *posts) Arm(now clock.Instant, parker *progress.Parker) clock.Instant {
	switch {
	case p.rx.posted.Len() > 0:
		if p.rx.holding() || p.link.Arm((*Waker)(parker)) {
			return now
		}
	case p.tx.waiting.Len() > 0:
		// An armed link would keep waking us for datagrams that nobody wants yet.
		return now.Add(sendRetry)
	}
	return clock.Never
}

// Due implements progress.Poller. A call that leaves work needs a new Arm.
func (p *posts) Due() clock.Instant { return 0 }

// abort fails every pending operation, and every later post.
func (p *posts) abort(err error) {
	p.err = err
	p.finishSends(err)
	for ; p.rx.posted.Len() > 0; p.rx.posted.Pop() {
		r := p.rx.posted.At(0)
		p.rx.complete(r.id, r.context, cq.Recv).Err = err
	}
	p.rx.entries.Publish()
}

func (p *posts) stop() {
	if p.tx.waiting.Len() > 0 {
		p.flush()
	}
	p.abort(net.ErrClosed)
	p.engine.Stop()
}

func (p *posts) join() {
	p.engine.Join()
	p.tx.entries.Queue.Unbind(&p.engine)
	p.rx.entries.Queue.Unbind(&p.engine)
}

// postError names the call. ErrAgain is routine, so it stays bare and costs no
// allocation.
func postError(call string, err error) error {
	if err == nil || errors.Is(err, ErrAgain) {
		return err
	}
	return fmt.Errorf("udpx: %s: %w", call, err)
}
