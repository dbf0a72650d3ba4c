// Package pingpong stands in for either end of libfabric's fi_pingpong, for its
// "udp" and "udp;ofi_rxd" providers.
//
// The two ends swap endpoint names over TCP, then bounce messages of each size
// over UDP. They do not exchange their options, so both must be given the same
// mode, sizes and iterations.
package pingpong

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// DefaultPort is the TCP port on which an fi_pingpong server listens.
const DefaultPort = 47592

// A Mode is a kind of endpoint and of message.
type Mode uint8

// The modes, with fi_pingpong's options for each.
const (
	Message  Mode = iota // -p "udp;ofi_rxd" -e rdm -m msg
	Tagged               // -p "udp;ofi_rxd" -e rdm -m tagged
	Datagram             // -p udp -e dgram; it survives no loss
)

// Options describe one end.
type Options struct {
	// Server is the host to connect to. Without one, this end is the server.
	Server netip.Addr
	// Port is the server's TCP port (-B there, -P on a client). On a server, zero is any.
	Port int
	// Bind is the address to listen on or connect from. Unset, it is any.
	Bind netip.Addr
	// IPv6 (-6) is implied by an IPv6 address in Bind.
	IPv6 bool

	Mode       Mode
	Sizes      []int // -S
	Iterations int   // -I
	Check      bool  // -c: send the test pattern, and verify it on receipt

	// Timeout ends a run that has made no progress for so long. A server waits
	// for its client without limit.
	Timeout time.Duration
	// Driver opens the link. Nil means sockets.
	Driver udpx.Driver
	// Listening is told the server's TCP address once a client can connect.
	Listening func(netip.AddrPort)
}

// MaxSize returns the size of the mode's largest message.
func (m Mode) MaxSize() int {
	if m == Datagram {
		return fiwire.MaxPacket
	}
	return 1 << 30
}

// Sizes returns fi_pingpong's default list, or that of "-S all".
func (m Mode) Sizes(all bool) []int {
	sizes := []int{64, 256, 1 << 10, 4 << 10, 64 << 10, 1 << 20}
	if all {
		sizes = []int{0, 1}
		for n := 2; n <= 1<<22; n *= 2 {
			sizes = append(sizes, n, n+n/2)
		}
	}
	return slices.DeleteFunc(sizes, func(n int) bool { return n > m.MaxSize() })
}

// Run is one end of one test. It reports the time that the iterations of each size
// took. It opens every socket, and makes every call back, on the calling goroutine.
func Run(ctx context.Context, o Options, report func(size int, elapsed time.Duration)) error {
	ctl, err := connect(ctx, &o)
	if err != nil {
		return err
	}
	defer ctl.conn.Close()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() { ctl.conn.Close() })()
	s := &session{Options: o, ctl: ctl}
	hint := "both ends need the same mode, sizes and iterations"
	if o.Mode == Datagram {
		hint += ", and datagram mode survives no loss"
	}
	s.stalled = time.AfterFunc(o.Timeout, func() { cancel(fmt.Errorf("nothing from the other end in %v: %s", o.Timeout, hint)) })
	defer s.stalled.Stop()

	if err := s.run(ctx, report); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

// These are fi_pingpong's.
const (
	tag      = 1234
	fin      = "fin\x00"
	alphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

// An endpoint is one of udpx or of rxd.
type endpoint interface {
	LocalAddr() netip.AddrPort
	AV() *av.Vector
	RxCQ() *cq.Queue
	Close() error
}

// A session is a run whose two ends have met.
type session struct {
	Options
	ctl *control
	// stalled cancels the run. A context with a deadline for each wait would cost a good part of a round trip.
	stalled *time.Timer

	ep   endpoint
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
	if err := s.post(rxd.OpRecv, s.in); err != nil {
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
	var ep endpoint
	addr := netip.AddrPortFrom(local, 0).String()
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

// post sends b, or receives into it. A receive sends nothing itself, so that the ack leaves with the next send.
func (s *session) post(kind rxd.Kind, b []byte) (err error) {
	op := rxd.Op{Kind: kind, Peer: s.peer, Buf: b}
	if kind == rxd.OpRecv {
		op.Peer, op.Flags = av.Any, rxd.More
	}
	if s.Mode == Tagged {
		op.Flags, op.Tag = op.Flags|rxd.Tagged, tag
	}
	switch ep, bare := s.ep.(*udpx.Endpoint); {
	case !bare:
		_, err = s.ep.(*rxd.Endpoint).Post(op)
	case kind == rxd.OpRecv:
		_, err = ep.PostRecv(udpx.Msg{Buf: b})
	default:
		_, err = ep.PostSend(udpx.Msg{Peer: s.peer, Buf: b})
	}
	return err
}

func (s *session) measure(ctx context.Context, size int) (time.Duration, error) {
	err, start := s.ctl.sync(), time.Now()
	for i := 0; i < 2*s.Iterations && err == nil; i++ {
		if clientsTurn := i%2 == 0; clientsTurn == s.ctl.server {
			err = s.receive(ctx, s.pattern(s.received, size), s.Check)
		} else {
			err = s.post(rxd.OpSend, s.pattern(s.sent, size))
			s.sent++
		}
	}
	if err != nil {
		return 0, err
	}
	return time.Since(start), s.ctl.compareCounts(s.Iterations)
}

// receive takes a message, which must have the length of want, and its bytes if they are to be checked.
func (s *session) receive(ctx context.Context, want []byte, check bool) error {
	var b []byte
	for b == nil { // The completions of sends come on the way.
		n, err := s.ep.RxCQ().Wait(ctx, s.entries[:])
		s.stalled.Reset(s.Timeout)
		for i := range n {
			e := &s.entries[i]
			err = cmp.Or(err, e.Err)
			if err == nil && e.Flags&cq.Recv != 0 {
				b = s.in[:e.Len]
			}
		}
		if err != nil {
			return err
		}
	}
	switch {
	case len(b) != len(want):
		return fmt.Errorf("a message of %d bytes arrived: both ends need the same sizes and iterations", len(b))
	case check && !bytes.Equal(b, want):
		at := sort.Search(len(b), func(i int) bool { return !bytes.HasPrefix(want, b[:i+1]) })
		return fmt.Errorf("message %d lacks the test pattern, from byte %d: does the other end have -c?", s.received, at)
	}
	s.received++
	return s.post(rxd.OpRecv, s.in)
}

func (s *session) finish(ctx context.Context) error {
	if err := s.post(rxd.OpSend, []byte(fin)); err != nil {
		return err
	}
	if err := s.receive(ctx, []byte(fin), true); err != nil {
		return err
	}
	if ep, ok := s.ep.(*rxd.Endpoint); ok {
		// The test has passed. The other end may exit before its last ack gets through.
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_ = ep.Shutdown(ctx)
	}
	return nil
}
