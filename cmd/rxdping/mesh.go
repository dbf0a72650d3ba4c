package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

type meshFlags struct {
	endpointFlags
	hosts hostsFlags
	pings diag.MeshPings
}

func meshCommand(out *printer) *cobra.Command {
	f := meshFlags{pings: diag.MeshPings{Count: 100, Interval: 10 * time.Millisecond, Timeout: 2 * time.Second}}
	cmd := &cobra.Command{
		Use:   "mesh HOST[:PORT]...",
		Short: "Have servers ping each other, and show the bad hosts and links",
		Long: `Mesh asks the server on each host to ping all the others, and shows a matrix of
their round trips and loss. The servers and this command need the same secret,
or certificates from an authority that they all trust.
Names are looked up here, so give addresses that the servers can reach too.`,
		Example: "  rxdping mesh --secret-file secret node1 node2 node3\n  rxdping mesh --secret-file secret --hosts hosts.txt --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			hosts, err := f.hosts.list(cmd, args)
			if err != nil {
				return err
			}
			return f.run(cmd.Context(), out, hosts)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	f.hosts.register(flags)
	flags.VarP(countValue(&f.pings.Count, 1, diag.MaxMeshCount), "count", "c", "pings from each server to each other one")
	flags.VarP(durationValue(&f.pings.Interval, diag.MinMeshInterval), "interval", "i", "the time between pings")
	flags.VarP(durationValue(&f.pings.Timeout, time.Millisecond), "timeout", "W", "how long to wait for an answer")
	f.family.register(flags)
	f.registerSecrets(flags)
	f.registerCapture(flags)
	out.register(flags)
	return cmd
}

func (f *meshFlags) run(ctx context.Context, out *printer, names []string) error {
	switch {
	case len(names) < 2:
		return errors.New(`mesh needs two hosts or more (see "rxdping mesh --help")`)
	case f.pings.Interval > diag.MaxMeshInterval:
		return fmt.Errorf("-i/--interval: a mesh allows at most %v", diag.MaxMeshInterval)
	case f.pings.Timeout > diag.MaxMeshTimeout:
		return fmt.Errorf("-W/--timeout: a mesh allows at most %v", diag.MaxMeshTimeout)
	}
	defer f.close()
	cfg, err := f.open(out)
	if err != nil {
		return err
	}
	if err := diag.CheckMeshEndpoint(cfg); err != nil {
		return err
	}
	cfg.Driver, err = f.tap(out, cfg.Driver)
	if err != nil {
		return err
	}
	start := time.Now()
	hosts := f.lookUpAll(ctx, names)
	servers, err := meshServers(hosts)
	if err != nil {
		return err
	}
	if len(servers) > 0 && !slices.ContainsFunc(servers, func(s netip.AddrPort) bool { return s.Addr().Is4() != servers[0].Addr().Is4() }) {
		cfg.Addr = diag.ClientAddress(servers[0].Addr())
	}
	out.heading(fmt.Sprintf("%d servers each send the others %d pings; times are full round trips", len(hosts), f.pings.Count))
	rows, err := diag.Mesh(ctx, cfg, servers, meshNames(hosts), f.pings)
	if err != nil {
		return err
	}
	m := newMatrix(hosts, rows)
	found := m.findings()
	out.printMatrix(m, found)
	sum := summaryJSON{Seconds: seconds(time.Since(start))}
	sum.hostsJSON, sum.meshJSON = out.printMeshJSON(m, found)
	if ctx.Err() == nil {
		err = f.verdict(m)
	}
	err = errors.Join(err, f.close())
	out.summary(sum, err)
	return err
}

func (f *meshFlags) lookUpAll(ctx context.Context, names []string) []meshHost {
	hosts := make([]meshHost, len(names))
	forEachHost(len(names), func(i int) {
		server, err := f.lookUp(ctx, names[i], "", f.pings.Timeout)
		hosts[i] = meshHost{name: names[i], server: server, err: err}
	})
	return hosts
}

// meshServers returns the addresses of the hosts that have one.
func meshServers(hosts []meshHost) (servers []netip.AddrPort, err error) {
	names := make(map[netip.AddrPort]string)
	for _, h := range hosts {
		if h.err != nil {
			continue
		}
		if other, listed := names[h.server]; listed {
			return nil, fmt.Errorf("%q and %q are the same server, %v: list it once", other, h.name, h.server)
		}
		names[h.server] = h.name
		servers = append(servers, h.server)
		if first := servers[0]; first.Addr().IsLoopback() != h.server.Addr().IsLoopback() {
			return nil, fmt.Errorf("%q is %v and %q is %v, but other hosts cannot reach a loopback address: give the address that they use",
				names[first], first.Addr(), h.name, h.server.Addr())
		}
	}
	return servers, nil
}

// meshNames returns the names of the servers that were given by name.
func meshNames(hosts []meshHost) map[netip.AddrPort]string {
	names := make(map[netip.AddrPort]string)
	for _, h := range hosts {
		if name := hostName(h.name); h.err == nil && name != "" {
			names[h.server] = name
		}
	}
	return names
}

// verdict fails a mesh in which a host or a link is down.
func (f *meshFlags) verdict(m *matrix) error {
	failed, down := m.failedHosts(), m.count(linkDown)
	if failed == 0 && down == 0 {
		return nil
	}
	text := fmt.Sprintf("%d of %d hosts failed, and %d of %d tested links are down", failed, len(m.hosts), down, m.tested())
	if i := slices.IndexFunc(m.hosts, func(h meshHost) bool { return h.silent }); i >= 0 {
		text += "\n" + f.serveAdvice(m.hosts[i].server)
	}
	return diag.PeerError{Err: errors.New(text)}
}
