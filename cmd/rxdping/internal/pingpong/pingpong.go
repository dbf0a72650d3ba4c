// Package pingpong stands in for either end of libfabric's fi_pingpong, for its
// "udp" and "udp;ofi_rxd" providers.
//
// The two ends swap endpoint names over TCP, then bounce messages of each size
// over UDP. They do not exchange their options, so both must be given the same
// mode, sizes and iterations.
package pingpong

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/wire/fiwire"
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

// Run is one end of one test. It calls report after each size. It opens every
// socket, and makes every call back, on the calling goroutine.
func Run(ctx context.Context, o Options, report func(Result)) error {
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
	cancel(fmt.Errorf("nothing from the other end in %v: %s", s.Timeout, hint))
}
