package diag

import (
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"

	"github.com/udpfab/udpfab/afxdp"
	"github.com/udpfab/udpfab/udpx"
)

// An Interface describes what an endpoint would get on a network interface. Its
// keys are those of rxdping --json, in which no list is null.
type Interface struct {
	Name  string       `json:"name"`
	Up    bool         `json:"up"`
	MTU   int          `json:"mtu"`
	Addrs []netip.Addr `json:"addrs"`

	Link   string `json:"link"` // the fastest
	Reason string `json:"link_reason"`
	Driver string `json:"driver,omitempty"`
	Queues int    `json:"queues,omitempty"`

	// These are what a kernel socket gets, which is the same on every interface.
	GSO             bool `json:"gso"`
	GRO             bool `json:"gro"`
	RecvBuffer      int  `json:"recv_buffer_bytes"`
	RecvBufferAsked int  `json:"recv_buffer_asked_bytes"`

	Advice []string `json:"advice"`
}

// Interfaces describes the named interfaces, or all. It changes and sends nothing.
func Interfaces(names ...string) (all []Interface, err error) {
	for _, name := range names {
		if err := CheckInterface(name); err != nil {
			return nil, err
		}
	}
	system, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	socket, err := udpx.Sockets{}.Open(udpx.LinkConfig{Addr: netip.AddrPortFrom(netip.IPv4Unspecified(), 0)})
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	for _, nic := range system {
		if len(names) > 0 && !slices.Contains(names, nic.Name) {
			continue
		}
		xdp, err := afxdp.Driver{Interface: nic.Name}.Probe()
		if err != nil {
			xdp = afxdp.Report{Link: "none", Reason: err.Error()}
		}
		s := socket.Info()
		i := Interface{
			Name: nic.Name, Up: nic.Flags&net.FlagUp != 0, MTU: nic.MTU, Addrs: []netip.Addr{},
			Link: xdp.Link, Reason: xdp.Reason, Driver: xdp.Driver, Queues: xdp.Queues,
			GSO: s.GSO, GRO: s.GRO, RecvBuffer: s.RecvBuffer, RecvBufferAsked: s.RecvBufferAsked,
		}
		addrs, err := nic.Addrs()
		if err != nil {
			return nil, fmt.Errorf("addresses of %s: %w", nic.Name, err)
		}
		for _, a := range addrs {
			if p, err := netip.ParsePrefix(a.String()); err == nil {
				i.Addrs = append(i.Addrs, p.Addr())
			}
		}
		i.Advice = i.advise(s)
		all = append(all, i)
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

func (i *Interface) advise(socket udpx.LinkInfo) []string {
	advice := []string{}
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
	if tip := BufferAdvice(socket); tip != "" {
		advice = append(advice, tip)
	}
	if runtime.GOOS == "linux" && (!i.GSO || !i.GRO) {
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
