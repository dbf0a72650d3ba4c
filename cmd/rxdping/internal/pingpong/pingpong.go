// Package pingpong stands in for either end of libfabric's fi_pingpong, for its
// "udp" and "udp;ofi_rxd" providers.
//
// The two ends swap endpoint names over TCP, then bounce messages of each size
// over UDP. They do not exchange their options, so both must be given the same
// mode, sizes and iterations.
package pingpong

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/udpx"
)

// DefaultPort is the TCP port on which an fi_pingpong server listens.
const DefaultPort = 47592

// MaxSize is the largest message that Run takes.
const MaxSize = 1 << 30

// A Mode is a kind of endpoint and of message.
type Mode uint8

// The modes, with fi_pingpong's options for each.
const (
	Message  Mode = iota // -p "udp;ofi_rxd" -e rdm -m msg
	Tagged               // -p "udp;ofi_rxd" -e rdm -m tagged
	Datagram             // -p udp -e dgram; it survives no loss
)

// Options describe one end. The zero value is a server with fi_pingpong's defaults.
type Options struct {
	// Server is the host to connect to. Without one, this end is the server.
	Server string
	// Port is the server's TCP port (-B there, -P on a client). Zero means
	// DefaultPort, and on a server a negative value means any.
	Port int
	// Bind is the address to listen on or connect from. Unset, it is any.
	Bind netip.Addr
	// IPv6 (-6) is implied by an IPv6 address in Server or Bind.
	IPv6 bool

	Mode       Mode
	Sizes      []int // -S; nil means the default list. See ParseSizes.
	Iterations int   // -I; zero means 10
	Check      bool  // -c: send the test pattern, and verify it on receipt

	// Timeout ends a run that has made no progress for so long; zero means
	// 10 s. A server waits for its client without limit.
	Timeout time.Duration
	// Driver opens the link. Nil means sockets.
	Driver udpx.Driver
	// Listening, if set, is told the server's TCP address once a client can connect.
	Listening func(netip.AddrPort)
}

// A Result is the outcome for one size.
type Result struct {
	Size       int
	Iterations int // round trips, of two transfers each
	Elapsed    time.Duration
}

// Bytes returns the bytes moved in both directions.
func (r Result) Bytes() int64 { return 2 * int64(r.Size) * int64(r.Iterations) }

// MBPerSec returns fi_pingpong's MB/sec column.
func (r Result) MBPerSec() float64 { return float64(r.Bytes()) / 1e6 / max(r.Elapsed, 1).Seconds() }

// MicrosPerTransfer returns fi_pingpong's usec/xfer column: half a round trip.
func (r Result) MicrosPerTransfer() float64 {
	return r.Elapsed.Seconds() * 1e6 / float64(2*r.Iterations)
}

func (m Mode) maxSize() int {
	if m == Datagram {
		return fiwire.MaxPacket
	}
	return MaxSize
}

// ParseSizes reads the argument of -S: a number of bytes, "all", or "" for the
// default list. Lists stop at the largest message of the mode.
func ParseSizes(arg string, mode Mode) ([]int, error) {
	var sizes []int
	switch arg {
	case "":
		sizes = []int{64, 256, 1 << 10, 4 << 10, 64 << 10, 1 << 20}
	case "all":
		sizes = []int{0, 1}
		for n := 2; n <= 1<<22; n *= 2 {
			sizes = append(sizes, n, n+n/2)
		}
	default:
		n, err := strconv.ParseInt(arg, 0, 0)
		if err != nil {
			return nil, fmt.Errorf("size %q is neither a number of bytes nor \"all\"", arg)
		}
		return []int{int(n)}, mode.checkSize(int(n))
	}
	return slices.DeleteFunc(sizes, func(n int) bool { return n > mode.maxSize() }), nil
}

func (m Mode) checkSize(n int) error {
	if n < 0 || n > m.maxSize() {
		return fmt.Errorf("size %d is outside this mode's range, 0 to %d", n, m.maxSize())
	}
	return nil
}

// resolve fills in the defaults and checks the rest.
func (o *Options) resolve() error {
	o.Port, o.Iterations = cmp.Or(o.Port, DefaultPort), cmp.Or(o.Iterations, 10)
	o.Timeout = cmp.Or(o.Timeout, 10*time.Second)
	server, _ := netip.ParseAddr(o.Server) // a host name is looked up later
	o.IPv6 = o.IPv6 || server.Unmap().Is6() || o.Bind.Unmap().Is6()
	switch {
	case o.Mode > Datagram:
		return fmt.Errorf("unknown mode %d", o.Mode)
	case o.Port > 65535 || o.Port < 0 && o.Server != "":
		return fmt.Errorf("port %d is outside 1 to 65535", o.Port)
	case o.Iterations < 0 || o.Iterations > maxCount:
		return fmt.Errorf("%d iterations are outside 1 to %d", o.Iterations, maxCount)
	case o.Timeout < time.Millisecond:
		return fmt.Errorf("timeout %v is under 1ms", o.Timeout)
	case len(o.Sizes) == 0:
		o.Sizes, _ = ParseSizes("", o.Mode) // the default list always parses
	}
	for _, n := range o.Sizes {
		if err := o.Mode.checkSize(n); err != nil {
			return err
		}
	}
	return nil
}

// Run is one end of one test. It calls report, unless that is nil, after each
// size. It opens every socket, and makes every call back, on the calling goroutine.
func Run(ctx context.Context, o Options, report func(Result)) error {
	if err := o.resolve(); err != nil {
		return err
	}
	ctl, err := connect(ctx, &o)
	if err != nil {
		return err
	}
	defer ctl.conn.Close()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() { ctl.conn.Close() })()
	s := &session{Options: o, ctl: ctl}
	go s.watch(ctx, cancel)

	err = s.run(ctx, report)
	if cause := context.Cause(ctx); err != nil && cause != nil {
		return cause
	}
	return err
}

// watch cancels a run that has stalled. A deadline on each wait would cost a
// good part of a round trip.
func (s *session) watch(ctx context.Context, cancel context.CancelCauseFunc) {
	const checks = 4
	ticker := time.NewTicker(s.Timeout / checks)
	defer ticker.Stop()
	var last uint64
	for still := 0; still < checks; still++ {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if steps := s.steps.Load(); steps != last {
			last, still = steps, -1
		}
	}
	hint := "both ends need the same mode, sizes and iterations"
	if s.Mode == Datagram {
		hint += ", and datagram mode survives no loss"
	}
	cancel(fmt.Errorf("%w in %v: %s", errStalled, s.Timeout, hint))
}

var errStalled = errors.New("nothing from the other end")
