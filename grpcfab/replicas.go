package grpcfab

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rpc"
)

// This file finds out which of a target's replicas are up, and picks one for each call.

type replicaSet struct {
	up        atomic.Pointer[[]*conn] // It is replaced under mu, and never nil.
	turn      atomic.Uint32
	lookAgain chan struct{}

	mu        sync.Mutex
	all       map[av.Addr]*replica // nil until the first lookup has ended
	lookupErr error
	changed   chan struct{} // It is closed and replaced at each change.
}

// A replica is one address of the target. A goroutine keeps a conn to it.
type replica struct {
	handle   av.Addr
	remove   context.CancelFunc
	probeNow chan struct{}

	// The set's lock guards these.
	probing  bool
	probedAt time.Time // when the latest probe began
	err      error     // of the latest probe to end
}

// A conn is a replica for as long as it is taken to be up.
type conn struct {
	handle av.Addr
	peer   *peer.Peer
	doubt  context.CancelFunc // has the replica probed again
}

const (
	minProbePause = 10 * time.Millisecond
	maxProbePause = 2 * time.Second
	// probeTimeout is how long grpc-go tries to connect.
	probeTimeout = 20 * time.Second
	// secondChance is how long a call that has nowhere else to go waits for a replica that was down.
	secondChance = 250 * time.Millisecond
)

// change makes a change under the lock, and wakes the calls that wait.
func (s *replicaSet) change(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	close(s.changed)
	s.changed = make(chan struct{})
}

// setReplicas follows a lookup. The calls in progress at a replica that it lacks go on.
func (c *Client) setReplicas(handles map[av.Addr]bool, lookupErr error) {
	s := &c.replicas
	s.change(func() {
		old := s.all
		s.all = make(map[av.Addr]*replica)
		s.lookupErr = lookupErr
		for handle, r := range old {
			if handles[handle] {
				s.all[handle] = r
			} else {
				r.remove()
				_ = c.node.Endpoint().AV().Remove(handle) // Only the lookups change the vector.
			}
		}
		for handle := range handles {
			if s.all[handle] == nil {
				ctx, remove := context.WithCancel(c.closed)
				r := &replica{handle: handle, remove: remove, probeNow: make(chan struct{}, 1)}
				s.all[handle] = r
				c.background.Go(func() { c.keepUp(ctx, r) })
			}
		}
	})
}

// keepUp runs until the replica is removed.
func (c *Client) keepUp(ctx context.Context, r *replica) {
	s := &c.replicas
	for wait := minProbePause; ; wait = min(2*wait, maxProbePause) {
		s.change(func() {
			r.probing = true
			r.probedAt = time.Now()
		})
		limited, cancel := context.WithTimeout(ctx, probeTimeout)
		reply, err := c.node.CallWith(limited, r.handle, probeMethod, nil, nil, rpc.CallOptions{})
		cancel()
		if errors.Is(err, rpc.ErrBusy) {
			err = nil // It is there, and each call finds out whether it has room.
		}
		s.change(func() {
			r.probing = false
			r.err = err
		})
		if err == nil {
			c.use(ctx, r, reply.Session)
			nudge(s.lookAgain)
			wait = minProbePause
		}
		if !pause(ctx, wait/2+rand.N(wait/2), r.probeNow) {
			return
		}
	}
}

// use gives calls to a replica until its session ends, a call doubts it, or it is removed.
func (c *Client) use(ctx context.Context, r *replica, session *rpc.Session) {
	s := &c.replicas
	ctx, cancel := context.WithCancel(ctx)
	defer context.AfterFunc(session.Context(), cancel)()
	to := &conn{handle: r.handle, peer: peerOf(session, &c.cfg)}
	to.doubt = func() {
		cancel()
		s.change(func() {
			s.up.Store(new(slices.DeleteFunc(slices.Clone(*s.up.Load()), func(c *conn) bool { return c == to })))
		})
	}
	_, end := c.stats.beginConn(to.peer, true)
	defer end()
	s.change(func() { s.up.Store(new(append(slices.Clone(*s.up.Load()), to))) })
	<-ctx.Done()
	to.doubt()
}

// pick returns the next replica that is up. If there is none, it waits until all have
// failed a new probe, or with waitForReady until ctx ends.
func (c *Client) pick(ctx context.Context, waitForReady bool) (*conn, error) {
	s := &c.replicas
	var began time.Time
	for {
		if up := *s.up.Load(); len(up) == 1 {
			return up[0], nil
		} else if len(up) > 1 {
			return up[s.turn.Add(1)%uint32(len(up))], nil
		}
		if began.IsZero() {
			began = time.Now()
		}
		changed, err := s.review(began)
		if err != nil && !waitForReady && c.closed.Err() == nil {
			return nil, status.Errorf(codes.Unavailable, "grpcfab: no server of %s is up: %v", c.target, err)
		}
		select {
		case <-changed:
		case <-time.After(secondChance):
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-c.closed.Done():
			return nil, net.ErrClosed
		}
	}
}

// review has those replicas probed that have not been since a call began. It returns a channel
// that closes when it is worth looking again, and an error if the call has nothing to hope for.
func (s *replicaSet) review(began time.Time) (changed <-chan struct{}, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(*s.up.Load()) > 0 {
		now := make(chan struct{})
		close(now)
		return now, nil
	}
	nudge(s.lookAgain)
	hasHope := s.all == nil
	for _, r := range s.all {
		switch {
		case r.probing:
			hasHope = hasHope || r.err == nil || time.Since(r.probedAt) < secondChance
		case r.err == nil || r.probedAt.Before(began):
			nudge(r.probeNow)
			hasHope = true
		}
		err = cmp.Or(err, r.err)
	}
	if hasHope {
		return s.changed, nil
	}
	return s.changed, cmp.Or(err, s.lookupErr, errors.New("it has no address"))
}
