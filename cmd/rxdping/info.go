package main

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/afxdp"
	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/udpx"
)

func infoCommand(out *printer) *cobra.Command {
	var iface string
	cmd := &cobra.Command{
		Use:   "info [INTERFACE...]",
		Short: "Show what each interface offers, and what to tune",
		Long: `Info shows, for each network interface, its fastest link and why, its MTU, the
socket's offloads and buffer, and what to tune. It changes nothing.`,
		RunE: func(_ *cobra.Command, names []string) error {
			if iface != "" {
				names = append(names, iface)
			}
			return out.printInterfaces(names)
		},
	}
	cmd.Flags().VarP(textValue(&iface, "NAME", "an interface, such as eth0"), "interface", "I", "show only this interface")
	return cmd
}

// An interfaceJSON describes what an endpoint would get on a network interface. No list in it is null.
type interfaceJSON struct {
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

// printInterfaces describes the named interfaces, or all. It changes and sends nothing.
func (p *printer) printInterfaces(names []string) error {
	nics, err := findInterfaces(names...)
	if err != nil {
		return err
	}
	socket, err := udpx.Sockets{}.Open(udpx.LinkConfig{Addr: netip.AddrPortFrom(netip.IPv4Unspecified(), 0)})
	if err != nil {
		return err
	}
	defer socket.Close()
	s := socket.Info()
	for _, nic := range nics {
		addrs, err := addressesOf(nic)
		if err != nil {
			return fmt.Errorf("addresses of %s: %w", nic.Name, err)
		}
		xdp, err := afxdp.Driver{Interface: nic.Name}.Probe()
		if err != nil {
			xdp = afxdp.Report{Link: "none", Reason: err.Error()}
		}
		i := interfaceJSON{
			Name: nic.Name, Up: nic.Flags&net.FlagUp != 0, MTU: nic.MTU, Addrs: addrs,
			Link: xdp.Link, Reason: xdp.Reason, Driver: xdp.Driver, Queues: xdp.Queues,
			GSO: s.GSO, GRO: s.GRO, RecvBuffer: s.RecvBuffer, RecvBufferAsked: s.RecvBufferAsked,
		}
		i.Advice = i.advise(s)
		p.printInterface(i)
	}
	p.sum.Interfaces = len(nics)
	return nil
}

var upDown = map[bool]string{true: "up", false: "down"}

func (p *printer) printInterface(i interfaceJSON) {
	p.event("interface", i)
	p.heading("%s: %s, MTU %d", diag.Printable(i.Name), upDown[i.Up], i.MTU)
	p.field("  driver", "%s", diag.Printable(i.Driver))
	if i.Queues > 1 {
		p.field("  queues", "%d for receiving", i.Queues)
	}
	p.field("  addresses", "%s", listText(i.Addrs))
	p.field("  best link", "%s: %s", i.Link, diag.Printable(i.Reason))
	p.field("  sockets", "GSO %s, GRO %s; receive buffer %s asked, %s granted",
		onOff[i.GSO], onOff[i.GRO], sizeText(i.RecvBufferAsked), sizeText(i.RecvBuffer))
	for _, tip := range i.Advice {
		p.field("  to tune", "%s", p.paint(yellow, tip))
	}
}

// findInterfaces returns the named interfaces, or all. Its error names those that there are.
func findInterfaces(names ...string) ([]net.Interface, error) {
	nics, err := net.Interfaces()
	var known []string
	for _, nic := range nics {
		known = append(known, nic.Name)
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, cmp.Or(err, fmt.Errorf("no interface is named %q; this host has %v", name, known))
		}
	}
	return slices.DeleteFunc(nics, func(nic net.Interface) bool { return len(names) > 0 && !slices.Contains(names, nic.Name) }), err
}

func addressesOf(nic net.Interface) ([]netip.Addr, error) {
	ips := []netip.Addr{}
	addrs, err := nic.Addrs()
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			ips = append(ips, p.Addr())
		}
	}
	return ips, err
}

func (i *interfaceJSON) advise(socket udpx.LinkInfo) []string {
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
	if tip := bufferAdvice(socket); tip != "" {
		advice = append(advice, tip)
	}
	if runtime.GOOS == "linux" && (!i.GSO || !i.GRO) {
		advice = append(advice, "Linux 5.0 or later moves packets in trains (GSO and GRO)")
	}
	return advice
}

// bufferAdvice says how to get the receive buffer that a link asked for, or
// returns "" if it has it.
func bufferAdvice(l udpx.LinkInfo) string {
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
