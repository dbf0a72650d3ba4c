package stream

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/rxd"
)

// A Transport owns one endpoint, which both dials and accepts. All its methods
// are safe for concurrent use.
type Transport struct {
	endpoint    *rxd.Endpoint
	peerTimeout time.Duration
	policy      *tlsauth.Policy // nil without TLS
	host        host
	listener    atomic.Pointer[listener] // the latest, which may have closed
	grown       atomic.Int64             // the part of windowBudget that is in use
	dispatcher  dispatcher
	drain       drain
	done        chan struct{} // closed when the dispatcher has ended

	mu          sync.Mutex        // never taken under a trunk's lock
	trunks      map[uint64]*trunk // by tag
	dialled     map[av.Addr]*trunk
	accepted    map[av.Addr]int // how many trunks each peer has opened
	closing     bool
	tidyTimer   *time.Timer
	tidyPending bool
}

const (
	// defaultPeerTimeout is rxd's.
	defaultPeerTimeout = 10 * time.Second
	// unlimitedDepth keeps rxd from refusing a post. Each trunk bounds its own
	// operations, so that one cannot use up the room of another.
	unlimitedDepth = 1 << 30
)

// Open returns a transport on a new endpoint.
//
// The transport reads the endpoint's completions, so cfg.TxCQ and cfg.RxCQ must
// be nil. It sets TxDepth, RxDepth and MaxMessage itself.
func Open(cfg rxd.Config) (*Transport, error) {
	switch {
	case cfg.TxCQ != nil || cfg.RxCQ != nil:
		return nil, errors.New("stream: open: the transport has its own queue, so Config.TxCQ and RxCQ must be nil")
	case cfg.Wire != rxd.Native:
		return nil, fmt.Errorf("stream: open: Config.Wire is %v, and streams need the native wire", cfg.Wire)
	}
	t := &Transport{
		peerTimeout: cmp.Or(cfg.PeerTimeout, defaultPeerTimeout),
		dispatcher:  dispatcher{resets: make(map[av.Addr]int)},
		done:        make(chan struct{}),
		trunks:      make(map[uint64]*trunk),
		dialled:     make(map[av.Addr]*trunk),
		accepted:    make(map[av.Addr]int),
	}
	t.tidyTimer = time.AfterFunc(time.Hour, func() { t.later((*tidyDue)(t)) })
	t.tidyTimer.Stop()
	cfg.TxDepth, cfg.RxDepth, cfg.MaxMessage = unlimitedDepth, unlimitedDepth, maxMessage
	cfg.OnPeer = t.onPeer(cfg.OnPeer)

	// The lock keeps a first peer from starting the timer before there is an endpoint.
	t.mu.Lock()
	defer t.mu.Unlock()
	var err error
	t.endpoint, err = rxd.Open(cfg)
	if err != nil {
		return nil, fmt.Errorf("stream: %w", err)
	}
	if cfg.TLS != nil {
		t.policy, _ = tlsauth.NewPolicy(cfg.TLS) // rxd.Open has checked it.
	}
	t.host.network = hostnet.Current()
	t.dispatcher.ops = slices.Repeat([]rxd.Op{t.helloReceive()}, helloReceives)
	t.postOps()
	go t.dispatch()
	return t, nil
}

// onPeer wraps the program's OnPeer. A session may leave stray messages even if
// it never has a trunk.
func (t *Transport) onPeer(next func(rxd.PeerEvent)) func(rxd.PeerEvent) {
	return func(ev rxd.PeerEvent) {
		t.mu.Lock()
		t.tidySoon()
		t.mu.Unlock()
		if next != nil {
			next(ev)
		}
	}
}

// Endpoint returns the transport's endpoint, for its address, its statistics and
// remote memory. Use the blocking calls, such as Do: the endpoint's queue and
// all its messages belong to the transport.
func (t *Transport) Endpoint() *rxd.Endpoint { return t.endpoint }

// Close closes the transport at once. Its listener and connections fail with
// net.ErrClosed, their peers see a reset, and bytes on their way may be lost.
func (t *Transport) Close() error {
	err := t.endpoint.Close()
	<-t.done
	if errors.Is(err, net.ErrClosed) {
		return fmt.Errorf("stream: close: %w", err)
	}
	return err
}

// refuseNew ends dialling and accepting.
func (t *Transport) refuseNew() {
	t.mu.Lock()
	t.closing = true
	t.mu.Unlock()
	if l := t.listener.Load(); l != nil {
		l.close()
	}
}

func (t *Transport) allTrunks() []*trunk {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.trunks))
}
