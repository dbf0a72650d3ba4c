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
	return cmd
}

func (p *printer) printInterface(i diag.Interface) {
	p.event("interface", i)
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
	if len(i.Addrs) > 0 {
		p.field("  addresses", "%s", strings.Trim(fmt.Sprint(i.Addrs), "[]"))
	}
	p.field("  best link", "%s: %s", i.Link, diag.Printable(i.Reason))
	p.field("  sockets", "GSO %s, GRO %s; receive buffer %s asked, %s granted",
		either(i.GSO, "yes", "no"), either(i.GRO, "yes", "no"), sizeText(i.RecvBufferAsked), sizeText(i.RecvBuffer))
	for _, tip := range i.Advice {
		p.field("  to tune", "%s", p.paint(yellow, tip))
	}
}
