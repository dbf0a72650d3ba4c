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

	err = s.run(ctx, report)
	if cause := context.Cause(ctx); err != nil && cause != nil {
		return cause
	}
	return err
}
