package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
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
			all, err := diag.Interfaces(names...)
			if err != nil {
				return err
			}
			for n, i := range all {
				if n > 0 {
					out.printf("\n")
				}
				out.printInterface(i)
			}
			out.sum.Interfaces = len(all)
			return nil
		},
	}
	cmd.Flags().VarP(textValue(&iface, "NAME", "an interface, such as eth0"), "interface", "I", "show only this interface")
	out.register(cmd.Flags())
	return cmd
}

type interfaceJSON struct {
	Name            string   `json:"name"`
	Up              bool     `json:"up"`
	MTU             int      `json:"mtu"`
	Addrs           []string `json:"addrs"`
	Link            string   `json:"link"`
	Reason          string   `json:"link_reason"`
	Driver          string   `json:"driver,omitempty"`
	Queues          int      `json:"queues,omitempty"`
	GSO             bool     `json:"gso"`
	GRO             bool     `json:"gro"`
	RecvBuffer      int      `json:"recv_buffer_bytes"`
	RecvBufferAsked int      `json:"recv_buffer_asked_bytes"`
	Advice          []string `json:"advice"`
}

func (p *printer) printInterface(i diag.Interface) {
	addrs := []string{}
	for _, a := range i.Addrs {
		addrs = append(addrs, a.String())
	}
	s := i.Socket
	p.event("interface", interfaceJSON{
		i.Name, i.Up, i.MTU, addrs, i.Link, i.Reason, i.Driver, i.Queues,
		s.GSO, s.GRO, s.RecvBuffer, s.RecvBufferAsked, append([]string{}, i.Advice...),
	})

	either := func(b bool, yes, no string) string {
		if b {
			return yes
		}
		return no
	}
	facts := fmt.Sprintf("%s, MTU %d", either(i.Up, "up", "down"), i.MTU)
	if i.Driver != "" {
		facts += ", driver " + diag.Printable(i.Driver)
	}
	if i.Queues > 1 {
		facts += fmt.Sprintf(", %d receive queues", i.Queues)
	}
	p.printf("%s: %s\n", p.paint(bold, diag.Printable(i.Name)), facts)
	if len(addrs) > 0 {
		p.field("  addresses", "%s", strings.Join(addrs, ", "))
	}
	p.field("  best link", "%s: %s", i.Link, diag.Printable(i.Reason))
	p.field("  sockets", "GSO %s, GRO %s; receive buffer %s asked, %s granted",
		either(s.GSO, "yes", "no"), either(s.GRO, "yes", "no"), sizeText(s.RecvBufferAsked), sizeText(s.RecvBuffer))
	for _, tip := range i.Advice {
		p.field("  to tune", "%s", p.paint(yellow, tip))
	}
}
