// Package afxdp is a link for udpx and rxd that exchanges frames with a network
// interface through Linux's AF_XDP sockets, past the kernel's IP stack.
//
//	ep, err := rxd.Open(rxd.Config{
//		Addr:   "192.0.2.1:7000",
//		Driver: afxdp.Driver{Interface: "eth0"},
//	})
//
// On the wire it is ordinary UDP, so the peer may use any link. An XDP program
// takes the datagrams for the endpoint's address and port and leaves all other
// traffic to the kernel. A kernel socket holds the port and carries what XDP
// cannot: loopback, other interfaces, multicast, fragments, and datagrams whose
// next hop is not yet known. It also sends long runs of full datagrams, where
// its segmentation offload is the faster way.
//
// One process at a time can use an interface, with several endpoints. It needs
// Linux 5.10 or later, CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF, and CAP_IPC_LOCK or
// a large enough locked-memory limit. The traffic bypasses the firewall,
// queueing disciplines and packet captures, but not IPsec. See docs/afxdp.md.
package afxdp

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/udpfab/udpfab/internal/links"
	"github.com/udpfab/udpfab/udpx"
)

// A Mode says which links a [Driver] may open.
type Mode uint8

const (
	// Auto opens "xdp-zerocopy" where the kernel confirms it. Otherwise it
	// opens "sockets", with the reason in LinkInfo.Fallback.
	Auto Mode = iota
	// Best opens "xdp-zerocopy" if it can, or else "xdp-copy" with the reason
	// in LinkInfo.Fallback, or fails.
	Best
	// ZeroCopy opens "xdp-zerocopy" or fails.
	ZeroCopy
	// Copy opens "xdp-copy" or fails.
	Copy
)

// The values of LinkInfo.Name.
const (
	nameSockets  = "sockets"
	nameZeroCopy = "xdp-zerocopy"
	nameCopy     = "xdp-copy"
)

// Limits and defaults of a Driver's fields.
const (
	minFrames        = 64
	maxFrames        = 1 << 15
	defaultEndpoints = 4
	maxEndpoints     = 64
)

// A Driver opens links on one network interface. It is safe for concurrent use.
//
// The links of a process share a NIC's program and frame memory, so the first
// to open settles zero-copy, Generic, Frames and Endpoints until the last has
// closed.
type Driver struct {
	// Interface names an Ethernet interface. The address to bind must be one
	// of its own, or a wildcard. For a VLAN or a bond, XDP runs on the NICs
	// below it.
	Interface string
	Mode      Mode

	// Generic runs the XDP program in the kernel's network core, for a device
	// whose driver cannot run it. That rules out zero-copy.
	Generic bool

	// Frames is how many datagrams can wait for an endpoint on each receive
	// queue: a power of two from 64 to 32768. Zero means 2048, or fewer where
	// that would lock 128 MiB or pass the locked-memory limit.
	Frames int

	// Endpoints is how many links can be open on the interface at once, up to
	// 64. Frame memory is set aside for each, so that one which stops
	// receiving cannot starve the others. Zero means 4. If the first to open
	// is a scalable endpoint, its contexts together count as one.
	Endpoints int

	// Sockets opens the kernel socket that holds the port, which is also the
	// link that Auto falls back to. Its DSCP marks the frames too, and its
	// NoGSO keeps bulk traffic on XDP.
	Sockets udpx.Sockets
}

// Open implements [udpx.Driver].
func (d Driver) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	if err := d.check(); err != nil {
		return nil, d.wrap(err)
	}
	sock, err := d.Sockets.Open(cfg)
	if err != nil {
		return nil, err
	}
	l, err := d.open(cfg, sock)
	switch {
	case err == nil:
		return l, nil
	case d.Mode == Auto:
		return links.Fallback{Link: sock, Reason: d.noZeroCopy(err)}, nil
	}
	_ = sock.Close()
	return nil, d.wrap(err)
}

// A Report says what [Driver.Open] is expected to do.
type Report struct {
	Link   string // "xdp-zerocopy", "xdp-copy" or "sockets"
	Reason string // why that one; never empty
	Driver string // the kernel's driver for the interface's NIC, if known
	Queues int    // the receive queues of all its NICs, if known
}

// Probe reports which link Open would give, or the error it would fail with.
// It assumes a wildcard address, needs no privilege and changes nothing. It makes
// the same checks as Open, but a driver may still refuse for a reason of its own.
func (d Driver) Probe() (Report, error) {
	if err := d.check(); err != nil {
		return Report{}, d.wrap(err)
	}
	r, err := d.probe()
	if err != nil && d.Mode == Auto {
		r.Link, r.Reason = nameSockets, err.Error()
		return r, nil
	}
	return r, d.wrap(err)
}

// check finds the mistakes that no fallback should hide.
func (d Driver) check() error {
	switch {
	case d.Mode > Copy:
		return fmt.Errorf("unknown mode %d", d.Mode)
	case d.Frames != 0 && (d.Frames < minFrames || d.Frames > maxFrames || d.Frames&(d.Frames-1) != 0):
		return fmt.Errorf("Driver.Frames is %d, not a power of two from %d to %d", d.Frames, minFrames, maxFrames)
	case d.Endpoints < 0 || d.Endpoints > maxEndpoints:
		return fmt.Errorf("Driver.Endpoints is %d, not from 0 to %d", d.Endpoints, maxEndpoints)
	case d.Interface == "":
		return errors.New("Driver.Interface is empty")
	case d.Sockets.Interface != "" && d.Sockets.Interface != d.Interface:
		return fmt.Errorf("Driver.Sockets is confined to another interface, %q", d.Sockets.Interface)
	}
	// If interfaces cannot be listed at all, that is a reason to fall back.
	all, err := net.Interfaces()
	if err == nil && !slices.ContainsFunc(all, func(ifi net.Interface) bool { return ifi.Name == d.Interface }) {
		return errors.New("no such network interface")
	}
	return nil
}

func (d Driver) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("afxdp: interface %q: %w", d.Interface, err)
}

// noZeroCopy words a reason for LinkInfo.Fallback.
func (d Driver) noZeroCopy(why error) string {
	return fmt.Sprintf("no AF_XDP zero-copy on %s: %v", d.Interface, why)
}

// An unsupportedError matches errors.ErrUnsupported without repeating its text.
type unsupportedError string

func unsupported(format string, args ...any) error {
	return unsupportedError(fmt.Sprintf(format, args...))
}

func (e unsupportedError) Error() string { return string(e) }
func (e unsupportedError) Unwrap() error { return errors.ErrUnsupported }
