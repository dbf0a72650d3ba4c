package grpcfab

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/rpc"
)

// This file finds out which of a target's replicas are up, and picks one for each call.

type replicaSet struct {
	view      atomic.Pointer[view] // It is replaced under mu.
	turn      atomic.Uint32
	lookAgain chan struct{}

	mu        sync.Mutex
	all       []*replica
	lookupErr error // nil until the first lookup has ended
}

// A view has the replicas that are up, until changed is closed.
type view struct {
	up      []*conn
	changed chan struct{}
}

func (s *replicaSet) up() []*conn { return s.view.Load().up }

// A replica is one address of the target. A goroutine keeps a conn to it.
type replica struct {
	handle   av.Addr
	remove   context.CancelFunc
	probeNow chan struct{}

	// The set's lock guards these.
	conn     *conn // nil while it is down
	probing  bool
	probedAt time.Time // when the latest probe began
	err      error     // of the latest probe to end
}

// A conn is a replica for as long as it is taken to be up.
type conn struct {
	handle av.Addr
	peer   *peer.Peer
	life   context.Context
	doubt  func() // ends life, and so has the replica probed again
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
	next := &view{changed: make(chan struct{})}
	for _, r := range s.all {
		if r.conn != nil && r.conn.life.Err() == nil {
			next.up = append(next.up, r.conn)
		}
	}
	close(s.view.Swap(next).changed)
}

// setReplicas follows a lookup, and uses up handles. The calls in progress at a replica that it lacks go on.
func (c *Client) setReplicas(handles map[av.Addr]bool, lookupErr error) {
	s := &c.replicas
	s.change(func() {
		s.lookupErr = cmp.Or(lookupErr, errors.New("it has no address"))
		s.all = slices.DeleteFunc(s.all, func(r *replica) bool {
			if handles[r.handle] {
				delete(handles, r.handle)
				return false
			}
			r.remove()
			_ = c.node.Endpoint().AV().Remove(r.handle) // Only the lookups change the vector.
			return true
		})
		for handle := range handles {
			ctx, remove := context.WithCancel(c.node.Context())
			r := &replica{handle: handle, remove: remove, probeNow: make(chan struct{}, 1)}
			s.all = append(s.all, r)
			c.background.Go(func() { c.keepUp(ctx, r) })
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
		reply, err := c.node.CallWith(limited, r.handle, session.ProbeMethod, nil, nil, rpc.CallOptions{})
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
			container.Signal(s.lookAgain)
			wait = minProbePause
		} else if ctx.Err() == nil {
			session.Count(c.front.Layer.Host, func(counts *observe.Counts) { counts.FailedDials++ })
		}
		if !session.Pause(ctx, wait/2+rand.N(wait/2), r.probeNow) {
			return
		}
	}
}

// use gives calls to a replica until its session ends, a call doubts it, or it is removed.
func (c *Client) use(ctx context.Context, r *replica, over *rpc.Session) {
	ctx, cancel := context.WithCancel(ctx)
	defer context.AfterFunc(over.Context(), cancel)()
	to := &conn{handle: r.handle, life: ctx, doubt: func() { c.replicas.change(cancel) }}
	to.peer, _ = peer.FromContext(c.connOf(over))
	c.replicas.change(func() { r.conn = to })
	<-ctx.Done()
	to.doubt()
}

// pick returns the next replica that is up. If there is none, it waits until all have
// failed a new probe, or with waitForReady until the call's context ends.
func (c *clientCall) pick() (*conn, error) {
	s, life := &c.client.replicas, c.client.node.Context()
	for began := (time.Time{}); c.ctx.Err() == nil; {
		v := s.view.Load()
		switch {
		case len(v.up) == 1:
			return v.up[0], nil
		case len(v.up) > 1:
			return v.up[s.turn.Add(1)%uint32(len(v.up))], nil
		case life.Err() != nil:
			return nil, context.Cause(life)
		}
		began = cmp.Or(began, time.Now())
		c.began = cmp.Or(c.began, began)
		if err := s.review(began); err != nil && !c.waitForReady {
			return nil, status.Errorf(codes.Unavailable, "grpcfab: no server of %s is up: %v", c.client.standIn.Target(), err)
		}
		session.Pause(c.ctx, secondChance, v.changed)
	}
	return nil, c.ctx.Err()
}

// review has those replicas probed that have not been since a call began. It returns an error if the call has nothing to hope for.
func (s *replicaSet) review(began time.Time) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	container.Signal(s.lookAgain)
	hasHope := false
	for _, r := range s.all {
		switch {
		case r.probing:
			hasHope = hasHope || r.err == nil || time.Since(r.probedAt) < secondChance
		case r.err == nil || r.probedAt.Before(began):
			container.Signal(r.probeNow)
			hasHope = true
		}
		err = cmp.Or(err, r.err)
	}
	if hasHope {
		return nil
	}
	return cmp.Or(err, s.lookupErr)
}
