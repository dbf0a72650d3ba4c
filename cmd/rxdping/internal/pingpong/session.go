package pingpong

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// These are fi_pingpong's.
const (
	tag      = 1234
	fin      = "fin\x00"
	alphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

// A session is a run whose two ends have met.
type session struct {
	Options
	ctl *control
	// stalled cancels the run. A context with a deadline for each wait would cost a good part of a round trip.
	stalled *time.Timer

	ep interface { // of udpx or of rxd
		LocalAddr() netip.AddrPort
		AV() *av.Vector
		RxCQ() *cq.Queue
		Close() error
	}
	peer av.Addr

	// Each message is a window on alphabets, which never changes. So no send has to
	// wait for an ack, which libfabric withholds while it waits on the control connection.
	alphabets, in  []byte
	sent, received int // messages so far, which number the pattern
	entries        [4]cq.Entry
}

// pattern returns an end's k-th message.
func (s *session) pattern(k, size int) []byte {
	return s.alphabets[7*(k%len(alphabet))%len(alphabet):][:size]
}

func (s *session) run(ctx context.Context, report func(int, time.Duration)) error {
	err := s.exchangeNames()
	if s.ep != nil {
		defer s.ep.Close()
	}
	if err != nil {
		return fmt.Errorf("exchange names: %w", err)
	}
	s.in = make([]byte, max(slices.Max(s.Sizes), len(fin)))
	s.alphabets = bytes.Repeat([]byte(alphabet), len(s.in)/len(alphabet)+2)
	if !s.Check {
		clear(s.alphabets)
	}
	if err := s.postRecv(); err != nil {
		return err
	}
	for _, size := range s.Sizes {
		elapsed, err := s.measure(ctx, size)
		if err != nil {
			return fmt.Errorf("size %d: %w", size, err)
		}
		report(size, elapsed)
	}
	if err := s.finish(ctx); err != nil {
		return fmt.Errorf("finish: %w", err)
	}
	return nil
}

// exchangeNames opens the endpoint and introduces the two ends, the server first.
func (s *session) exchangeNames() error {
	local, host := addrPort(s.ctl.conn.LocalAddr()).Addr(), addrPort(s.ctl.conn.RemoteAddr())
	if s.ctl.server {
		if err := s.introduce(local); err != nil {
			return err
		}
	}
	peer, err := s.ctl.receiveName()
	if err != nil {
		return err
	}
	network := hostnet.Current()
	defer network.Close()
	if !s.Bind.IsValid() { // fi_pingpong may choose another interface than the one we reached it by.
		local = network.Source(peer)
	}
	switch elsewhere := !host.Addr().IsLoopback() && network.Source(host) != host.Addr(); {
	case elsewhere && peer.Addr().IsLoopback():
		return fmt.Errorf("the other end, on %v, has bound the loopback address %v, which no other host can reach: give fi_pingpong an interface with FI_UDP_IFACE",
			host.Addr(), peer.Addr())
	case s.ctl.server:
	case !local.IsValid():
		return fmt.Errorf("this host has no route to the server's endpoint at %v (FI_UDP_IFACE picks fi_pingpong's interface)", peer)
	default:
		if err := s.introduce(local); err != nil {
			return err
		}
	}
	s.peer, err = s.ep.AV().Insert(peer)
	return err
}

// introduce opens the endpoint, and tells the other end its name.
func (s *session) introduce(local netip.Addr) (err error) {
	ep, addr := s.ep, netip.AddrPortFrom(local, 0).String()
	if s.Mode == Datagram {
		ep, err = udpx.Open(udpx.Config{Addr: addr, Driver: s.Driver})
	} else {
		ep, err = rxd.Open(rxd.Config{Addr: addr, Driver: s.Driver, Wire: rxd.Libfabric, PeerTimeout: s.Timeout})
	}
	if err != nil {
		return err
	}
	s.ep = ep
	return s.ctl.sendName(ep.LocalAddr())
}

func (s *session) postSend(b []byte) (err error) {
	switch ep := s.ep.(type) {
	case *udpx.Endpoint:
		_, err = ep.PostSend(udpx.Msg{Peer: s.peer, Buf: b})
	case *rxd.Endpoint:
		_, err = ep.Post(s.withTag(rxd.Op{Kind: rxd.OpSend, Peer: s.peer, Buf: b}))
	}
	return err
}

// postRecv sends nothing itself, so that the ack leaves with the next send.
func (s *session) postRecv() (err error) {
	switch ep := s.ep.(type) {
	case *udpx.Endpoint:
		_, err = ep.PostRecv(udpx.Msg{Buf: s.in})
	case *rxd.Endpoint:
		_, err = ep.Post(s.withTag(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.More, Buf: s.in}))
	}
	return err
}

func (s *session) withTag(op rxd.Op) rxd.Op {
	if s.Mode == Tagged {
		op.Flags, op.Tag = op.Flags|rxd.Tagged, tag
	}
	return op
}

func (s *session) measure(ctx context.Context, size int) (time.Duration, error) {
	err, start := s.ctl.sync(), time.Now()
	for i := 0; i < 2*s.Iterations && err == nil; i++ {
		if clientsTurn := i%2 == 0; clientsTurn == s.ctl.server {
			err = s.receive(ctx, size)
		} else {
			err = s.postSend(s.pattern(s.sent, size))
			s.sent++
		}
	}
	if err != nil {
		return 0, err
	}
	return time.Since(start), s.ctl.compareCounts(s.Iterations)
}

func (s *session) receive(ctx context.Context, size int) error {
	switch b, err := s.next(ctx); {
	case err != nil:
		return err
	case len(b) != size:
		return fmt.Errorf("a message of %d bytes arrived: both ends need the same sizes and iterations", len(b))
	case s.Check && !bytes.Equal(b, s.pattern(s.received, size)):
		at := sort.Search(size, func(i int) bool { return !bytes.HasPrefix(s.pattern(s.received, size), b[:i+1]) })
		return fmt.Errorf("message %d lacks the test pattern, from byte %d: does the other end have -c?", s.received, at)
	}
	s.received++
	return s.postRecv()
}

// next waits for a message, and takes the completions of sends on the way.
func (s *session) next(ctx context.Context) (message []byte, err error) {
	for message == nil && err == nil {
		var n int
		n, err = s.ep.RxCQ().Wait(ctx, s.entries[:])
		s.stalled.Reset(s.Timeout)
		for i := range n {
			if e := &s.entries[i]; e.Err != nil {
				return nil, e.Err
			} else if e.Flags&cq.Recv != 0 {
				message = s.in[:e.Len]
			}
		}
	}
	return message, err
}

func (s *session) finish(ctx context.Context) error {
	if err := s.postSend([]byte(fin)); err != nil {
		return err
	}
	b, err := s.next(ctx)
	if err != nil {
		return err
	}
	if string(b) != fin {
		return fmt.Errorf("a message of %d bytes arrived in place of the last: both ends need the same sizes", len(b))
	}
	if ep, ok := s.ep.(*rxd.Endpoint); ok {
		// The test has passed. The other end may exit before its last ack gets through.
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_ = ep.Shutdown(ctx)
	}
	return nil
}
