package pingpong

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/hostnet"
)

const fin = "fin\x00"

// A session is a run whose two ends have met.
type session struct {
	Options
	ctl   *control
	ep    endpoint
	peer  av.Addr
	queue *cq.Queue
	// stalled cancels the run. A context with a deadline for each wait would cost a good part of a round trip.
	stalled *time.Timer

	// A send's buffer is in use until its ack, which libfabric withholds while
	// it waits on the control connection. Sends alternate between two buffers,
	// so none has to wait for the latest ack.
	out            [2][]byte
	in             []byte
	sent, received int // messages so far, which number the pattern
	unacked        int
	arrived        bool // whether in holds a message
	length         int  // of that message
	entries        [4]cq.Entry
}

func (s *session) run(ctx context.Context, report func(int, time.Duration)) error {
	s.queue = cq.New(len(s.entries))
	defer func() {
		if s.ep != nil {
			s.ep.Close()
		}
	}()
	if err := s.exchangeNames(); err != nil {
		return fmt.Errorf("exchange names: %w", err)
	}
	size := max(slices.Max(s.Sizes), len(fin))
	s.in, s.out[0], s.out[1] = make([]byte, size), make([]byte, size), make([]byte, size)
	if err := s.ep.postRecv(s.in); err != nil {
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
func (s *session) exchangeNames() (err error) {
	var peer netip.AddrPort
	local := addrPort(s.ctl.conn.LocalAddr()).Addr()
	network := hostnet.Current()
	defer network.Close()
	if !s.ctl.server {
		peer, err = s.receivePeer(network)
		if err != nil {
			return err
		}
		// fi_pingpong may choose another interface than the one we reached it by.
		if !s.Bind.IsValid() {
			local = network.Source(peer)
			if !local.IsValid() {
				return fmt.Errorf("this host has no route to the server's endpoint at %v (FI_UDP_IFACE picks fi_pingpong's interface)", peer)
			}
		}
	}
	s.ep, err = open(&s.Options, netip.AddrPortFrom(local, 0), s.queue)
	if err != nil {
		return err
	}
	if err := s.ctl.sendName(s.ep.LocalAddr()); err != nil {
		return err
	}
	if s.ctl.server {
		peer, err = s.receivePeer(network)
		if err != nil {
			return err
		}
	}
	s.peer, err = s.ep.AV().Insert(peer)
	return err
}

// receivePeer returns the address of the other end's endpoint.
func (s *session) receivePeer(network *hostnet.Network) (netip.AddrPort, error) {
	peer, err := s.ctl.receiveName()
	host := addrPort(s.ctl.conn.RemoteAddr())
	elsewhere := !host.Addr().IsLoopback() && network.Source(host) != host.Addr()
	if err == nil && elsewhere && peer.Addr().IsLoopback() {
		err = fmt.Errorf("the other end, on %v, has bound the loopback address %v, which no other host can reach: give fi_pingpong an interface with FI_UDP_IFACE",
			host.Addr(), peer.Addr())
	}
	return peer, err
}

func (s *session) measure(ctx context.Context, size int) (time.Duration, error) {
	if err := s.ctl.sync(); err != nil {
		return 0, err
	}
	first, second := s.send, s.receive
	if s.ctl.server {
		first, second = second, first
	}
	start := time.Now()
	for range s.Iterations {
		if err := first(ctx, size); err != nil {
			return 0, err
		}
		if err := second(ctx, size); err != nil {
			return 0, err
		}
	}
	elapsed := time.Since(start)
	return elapsed, s.ctl.compareCounts(s.Iterations)
}

func (s *session) send(ctx context.Context, size int) error {
	for s.unacked >= len(s.out) {
		if err := s.wait(ctx); err != nil {
			return err
		}
	}
	b := s.out[s.sent%len(s.out)][:size]
	if s.Check {
		for rest, period := b, pattern(s.sent); len(rest) > 0; {
			rest = rest[copy(rest, period):]
		}
	}
	s.sent++
	s.unacked++
	return s.ep.postSend(s.peer, b)
}

func (s *session) receive(ctx context.Context, size int) error {
	b, err := s.next(ctx)
	if err != nil {
		return err
	}
	if len(b) != size {
		return fmt.Errorf("a message of %d bytes arrived: both ends need the same sizes and iterations", len(b))
	}
	if s.Check {
		period := pattern(s.received)
		for at := 0; at < size; at += len(period) {
			if !bytes.HasPrefix(period, b[at:min(at+len(period), size)]) {
				return fmt.Errorf("message %d lacks the test pattern, from byte %d or soon after: does the other end have -c?",
					s.received, at)
			}
		}
	}
	s.received++
	return s.ep.postRecv(s.in)
}

// next waits for a message.
func (s *session) next(ctx context.Context) ([]byte, error) {
	for !s.arrived {
		if err := s.wait(ctx); err != nil {
			return nil, err
		}
	}
	s.arrived = false
	return s.in[:s.length], nil
}

// wait takes at least one completion.
func (s *session) wait(ctx context.Context) error {
	n, err := s.queue.Wait(ctx, s.entries[:])
	s.stalled.Reset(s.Timeout)
	for i := range n {
		switch e := &s.entries[i]; {
		case e.Err != nil:
			return e.Err
		case e.Flags&cq.Recv != 0:
			s.arrived, s.length = true, e.Len
		default:
			s.unacked--
		}
	}
	return err
}

func (s *session) finish(ctx context.Context) error {
	if err := s.ep.postSend(s.peer, []byte(fin)); err != nil {
		return err
	}
	b, err := s.next(ctx)
	if err != nil {
		return err
	}
	if string(b) != fin {
		return fmt.Errorf("a message of %d bytes arrived in place of the last: both ends need the same sizes", len(b))
	}
	// The test has passed. The other end may exit before its last ack gets through.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	s.ep.drain(ctx)
	return nil
}

const (
	alphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	periods  = 64
)

var alphabets = []byte(strings.Repeat(alphabet, periods+1))

// pattern returns the start of an end's k-th message, which repeats to its end.
func pattern(k int) []byte {
	return alphabets[7*(k%len(alphabet))%len(alphabet):][:periods*len(alphabet)]
}
