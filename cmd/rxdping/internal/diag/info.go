package diag

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"

	"github.com/udpfab/udpfab/afxdp"
	"github.com/udpfab/udpfab/udpx"
)

// An Interface describes what an endpoint would get on a network interface.
type Interface struct {
	Name  string
	Up    bool
	MTU   int
	Addrs []netip.Addr
	afxdp.Report
	// Socket is what a kernel socket gets. That is the same on every interface.
	Socket udpx.LinkInfo
	Advice []string
}

// Interfaces describes the named interfaces, or all. It changes and sends nothing.
func Interfaces(names ...string) ([]Interface, error) {
	system, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var all []Interface
	for _, nic := range system {
		i := Interface{Name: nic.Name, Up: nic.Flags&net.FlagUp != 0, MTU: nic.MTU}
		addrs, err := nic.Addrs()
		if err != nil {
			return nil, fmt.Errorf("addresses of %s: %w", nic.Name, err)
		}
		for _, a := range addrs {
			if p, err := netip.ParsePrefix(a.String()); err == nil {
				i.Addrs = append(i.Addrs, p.Addr())
			}
		}
		all = append(all, i)
	}
	socket, err := probeSocket(all)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if err := CheckInterface(name); err != nil {
			return nil, err
		}
	}
	all = slices.DeleteFunc(all, func(i Interface) bool { return len(names) > 0 && !slices.Contains(names, i.Name) })
	for n := range all {
		i := &all[n]
		i.Report, err = (afxdp.Driver{Interface: i.Name}).Probe()
		if err != nil {
			i.Report = afxdp.Report{Link: "none", Reason: err.Error()}
		}
		i.Socket = socket
		i.Advice = i.advise()
	}
	return all, nil
}

// CheckInterface fails, naming those that there are, unless the interface exists.
func CheckInterface(name string) error {
	system, err := net.Interfaces()
	if err != nil {
		return err
	}
	var names []string
	for _, nic := range system {
		names = append(names, nic.Name)
	}
	if !slices.Contains(names, name) {
		return fmt.Errorf("no interface is named %q; this host has %v", name, names)
	}
	return nil
}

// probeSocket opens a socket at the first address that will have one, which is
// the loopback's wherever that is up.
func probeSocket(all []Interface) (udpx.LinkInfo, error) {
	var first error
	for _, i := range all {
		for _, a := range i.Addrs {
			link, err := udpx.Sockets{}.Open(udpx.LinkConfig{Addr: netip.AddrPortFrom(a, 0)})
			if err == nil {
				return link.Info(), link.Close()
			}
			first = cmp.Or(first, err)
		}
	}
	return udpx.LinkInfo{}, cmp.Or(first, errors.New("no interface has an address"))
}

func (i *Interface) advise() (advice []string) {
	const ethernetMTU, leastMTU = 1500, 1280
	switch {
	case !i.Up:
		return []string{"bring the interface up"}
	case len(i.Addrs) == 0:
		return []string{"give the interface an address"}
	case i.MTU < leastMTU:
		advice = append(advice, fmt.Sprintf("raise the MTU to %d or more: rxd's packets start at 1200 bytes", leastMTU))
	case i.MTU <= ethernetMTU:
		advice = append(advice, "an MTU of 9000 needs a sixth of the packets, if the whole path carries it")
	}
	if tip := BufferAdvice(i.Socket); tip != "" {
		advice = append(advice, tip)
	}
	if runtime.GOOS == "linux" && (!i.Socket.GSO || !i.Socket.GRO) {
		advice = append(advice, "Linux 5.0 or later moves packets in trains (GSO and GRO)")
	}
	return advice
}

// BufferAdvice says how to get the receive buffer that a link asked for, or
// returns "" if it has it.
func BufferAdvice(l udpx.LinkInfo) string {
	switch n := l.RecvBufferAsked; {
	case l.RecvBuffer >= n:
		return ""
	case runtime.GOOS == "linux":
		return fmt.Sprintf("raise the socket buffers: sysctl -w net.core.rmem_max=%d net.core.wmem_max=%d", n, n)
	case runtime.GOOS == "darwin":
		return fmt.Sprintf("raise the socket buffers: sysctl -w kern.ipc.maxsockbuf=%d", 2*n)
	default:
		return fmt.Sprintf("raise the system's limit on socket buffers to %d bytes", n)
	}
}
