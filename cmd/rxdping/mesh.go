package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

type meshFlags struct {
	endpointFlags
	hostsFile string
	pings     diag.MeshPings
}

func meshCommand(out *printer) *cobra.Command {
	f := meshFlags{pings: diag.MeshPings{Count: 100, Interval: 10 * time.Millisecond, Timeout: 2 * time.Second}}
	f.out = out
	cmd := &cobra.Command{
		Use:   "mesh HOST[:PORT]...",
		Short: "Have servers ping each other, and show the bad hosts and links",
		Long: `Mesh asks the server on each host to ping all the others, and shows a matrix of
their round trips and loss. A few writes of 1 MiB show a slow link or a small
MTU. The servers and this command need the same secret, or certificates from an
authority that they all trust.
Names are looked up here, so give addresses that the servers can reach too.`,
		Example: "  rxdping mesh --secret-file secret node1 node2 node3\n  rxdping mesh --secret-file secret --hosts hosts.txt --json",
		RunE:    func(cmd *cobra.Command, args []string) error { return f.run(cmd.Context(), args) },
	}
	flags := cmd.Flags()
	registerHosts(flags, &f.hostsFile)
	flags.VarP(countValue(&f.pings.Count, 1, diag.MaxMeshCount), "count", "c", "pings from each server to each other one")
	flags.VarP(durationValue(&f.pings.Interval, diag.MinMeshInterval, diag.MaxMeshWait), "interval", "i", "the time between pings")
	flags.VarP(durationValue(&f.pings.Timeout, time.Millisecond, diag.MaxMeshWait), "timeout", "W", "how long to wait for an answer")
	f.registerBasic(flags)
	return cmd
}

func (f *meshFlags) run(ctx context.Context, args []string) error {
	names, err := listHosts(args, f.hostsFile)
	switch {
	case err != nil:
		return err
	case len(names) < 2:
		return errors.New(`mesh needs two hosts or more (see "rxdping mesh --help")`)
	case !f.encrypted():
		return diag.ErrMeshNeedsProof
	}
	cfg, err := f.open()
	if err != nil {
		return err
	}
	hosts := make([]diag.MeshHost, len(names))
	forEachHost(len(names), func(i int) {
		hosts[i].Target, hosts[i].Err = f.lookUp(ctx, names[i], "", f.pings.Timeout)
	})
	cfg.Addr, err = meshClientAddress(names, hosts)
	if err != nil {
		return err
	}
	out := f.out
	out.heading("%d servers each send the others %d pings; times are full round trips", len(hosts), f.pings.Count)
	if err := diag.Mesh(ctx, cfg, hosts, f.pings); err != nil {
		return err
	}
	m := newMatrix(names, hosts)
	out.printMatrix(m)
	sum := new(hostsJSON)
	for _, row := range m.rows {
		out.event("mesh", row)
		sum.add(row.hostRow, &f.endpointFlags)
	}
	out.sum.hostsJSON, out.sum.meshJSON = sum, m.summary()
	if down := m.count[linkDown]; ctx.Err() == nil && sum.Failed+down > 0 {
		return diag.PeerErrorf("%d of %d hosts failed, and %d of %d tested links are down%s", sum.Failed, sum.Hosts, down, m.tested(), sum.advice)
	}
	return nil
}

// meshClientAddress checks that the servers can make a mesh, and returns where to
// bind so as to reach them all.
func meshClientAddress(names []string, hosts []diag.MeshHost) (addr string, err error) {
	first := slices.IndexFunc(hosts, func(h diag.MeshHost) bool { return h.Err == nil })
	for i, h := range hosts {
		if h.Err != nil {
			continue
		}
		same := slices.IndexFunc(hosts, func(other diag.MeshHost) bool { return other.Addr == h.Addr })
		switch ip, firstIP := h.Addr.Addr(), hosts[first].Addr.Addr(); {
		case same < i:
			return "", fmt.Errorf("%q and %q are the same server, %v: list it once", names[same], names[i], h.Addr)
		case ip.IsLoopback() != firstIP.IsLoopback():
			return "", fmt.Errorf("%q is %v and %q is %v, but other hosts cannot reach a loopback address: give the address that they use",
				names[first], firstIP, names[i], ip)
		case i == first:
			addr = diag.ClientAddress(ip)
		case ip.Is4() != firstIP.Is4():
			addr = "" // both families
		}
	}
	return addr, nil
}
