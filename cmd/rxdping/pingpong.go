package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/cmd/rxdping/internal/pingpong"
)

// libfabric's names for the two providers.
const plainProvider, rxdProvider = "udp", "udp;ofi_rxd"

type pingpongFlags struct {
	pingpong.Options
	endpointFlags
	serverPort                   int
	provider, endpoint, transmit string
	size, domain                 string
	verbose                      bool
}

func pingpongCommand(out *printer) *cobra.Command {
	f := pingpongFlags{transmit: "msg"}
	f.out, f.Iterations, f.Timeout = out, 10, 10*time.Second
	cmd := &cobra.Command{
		Use:   "pingpong [HOST]",
		Short: "Stand in for either end of libfabric's fi_pingpong",
		Long: `Pingpong is a client of the fi_pingpong on HOST. Without a host it is the
server. The two ends do not exchange their options, so give both the same. As in
fi_pingpong, usec/xfer is half a round trip.`,
		Example: `  rxdping pingpong -p "udp;ofi_rxd" -e rdm -c -S all
  fi_pingpong -p "udp;ofi_rxd" -e rdm -c -S all 192.0.2.1`,
		Args:    takes(0, 1, "at most one host"),
		PreRunE: func(cmd *cobra.Command, args []string) error { return f.complete(cmd.Context(), args) },
		RunE:    func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), out) },
	}
	flags := cmd.Flags()
	flags.VarP(choiceValue(&f.provider, plainProvider, rxdProvider, "ofi_rxd"), "provider", "p", `udp or "udp;ofi_rxd" (default: the one that has the endpoint type)`)
	flags.VarP(choiceValue(&f.endpoint, "dgram", "rdm"), "endpoint", "e", "the endpoint type: dgram or rdm (default dgram, or rdm if -p or -m needs it)")
	flags.VarP(choiceValue(&f.transmit, "msg", "tagged"), "mode", "m", "the transmit mode: msg or tagged")
	flags.VarP(textValue(&f.size, "SIZE", "a size such as 64k, or all"), "size", "S", "one size in bytes, or all (default 64 to 1MiB)")
	flags.VarP(countValue(&f.Iterations, 1, pingpong.MaxIterations), "iterations", "I", "round trips for each size")
	flags.BoolVarP(&f.Check, "check", "c", false, "check the data; the other end needs it too")
	flags.VarP(countValue(&f.Port, 0, 65535), "source-port", "B", "the server's own TCP port; 0 is any (default 47592)")
	flags.VarP(countValue(&f.serverPort, 1, 65535), "dest-port", "P", "the TCP port that a client connects to (default 47592)")
	flags.VarP(textValue(&f.domain, "NAME", "an interface, such as eth0"), "domain", "d", "use the address of this interface")
	flags.VarP(value[netip.Addr]{&f.Bind, "ADDR", parseLocalAddress}, "source", "s", "use this local address")
	flags.BoolVarP(&f.IPv6, "ipv6", "6", false, "use IPv6")
	flags.BoolVarP(&f.verbose, "verbose", "v", false, "say on standard error what the run will do")
	flags.VarP(durationValue(&f.Timeout, time.Millisecond, maxDuration), "timeout", "W", "how long to wait for the other end, once it has connected")
	f.registerCapture(flags)
	f.Port = pingpong.DefaultPort
	return cmd
}

// complete turns fi_pingpong's options into ours.
func (f *pingpongFlags) complete(ctx context.Context, args []string) (err error) {
	switch layered := strings.HasSuffix(f.provider, "ofi_rxd"); {
	case f.endpoint == "dgram" && layered:
		return fmt.Errorf("-p %q has no dgram endpoints: use -e rdm, or -p udp", f.provider)
	case f.endpoint == "dgram" && f.transmit == "tagged":
		return errors.New("-m tagged needs -e rdm")
	case f.transmit == "tagged":
		f.Mode = pingpong.Tagged
	case f.endpoint != "rdm" && !layered:
		f.Mode = pingpong.Datagram
	}
	f.Sizes = f.Mode.Sizes(f.size == "all")
	if f.size != "" && f.size != "all" {
		n, err := parseSize(f.size, 0, int64(f.Mode.MaxSize()))
		if err != nil {
			return fmt.Errorf("-S/--size %q: %w, or all", f.size, err)
		}
		f.Sizes = []int{int(n)}
	}

	if len(args) > 0 {
		if f.Port != pingpong.DefaultPort {
			return errors.New("-B is for the server; give a client the server's port with -P")
		}
		host := address{name: strings.Trim(args[0], "[]")}
		host.ip, _ = netip.ParseAddr(host.name)
		ip, err := family{v6: f.IPv6}.resolve(ctx, host, f.domain)
		if err != nil {
			return fmt.Errorf("host %q: %w", args[0], err)
		}
		f.Server, f.Port, f.IPv6 = ip, cmp.Or(f.serverPort, pingpong.DefaultPort), ip.Is6()
	}
	return cmp.Or(f.bindToInterface(), f.check())
}

// bindToInterface is -d, which -s overrides.
func (f *pingpongFlags) bindToInterface() error {
	if f.domain == "" || f.Bind.IsValid() {
		return nil
	}
	nics, err := findInterfaces(f.domain)
	if err != nil {
		return fmt.Errorf("-d/--domain: %w", err)
	}
	ips, err := addressesOf(nics[0])
	for _, f.Bind = range ips {
		if f.Bind.Is6() == f.IPv6 && !f.Bind.IsLinkLocalUnicast() {
			return nil
		}
	}
	return cmp.Or(err, fmt.Errorf("-d/--domain: %s has no address of this family", f.domain))
}

func parseLocalAddress(s string) (netip.Addr, error) {
	ip, err := netip.ParseAddr(s)
	if err != nil {
		return ip, errors.New("want a local address, such as 192.0.2.1")
	}
	return ip, nil
}

type pingpongJSON struct {
	Size int `json:"size"`
	diag.Counts
	Seconds diag.Seconds `json:"seconds"`
	RTT     float64      `json:"rtt_mean_us"`
	Gbit    float64      `json:"gbit_per_s"`
}

func (f *pingpongFlags) run(ctx context.Context, out *printer) (err error) {
	f.Driver, err = f.tap(nil)
	if err != nil {
		return err
	}
	if f.verbose {
		kinds := [...]string{pingpong.Message: "rdm messages", pingpong.Tagged: "tagged rdm messages", pingpong.Datagram: "datagrams"}
		fmt.Fprintf(out.stderr, "rxdping: %d round trips of %s for each size of %v\n", f.Iterations, kinds[f.Mode], f.Sizes)
	}
	began := f.Server.IsValid()
	f.Listening = func(addr netip.AddrPort) {
		began = true
		out.printf("listening on TCP %v\n", addr)
		out.event("listening", map[string]netip.AddrPort{"addr": addr})
	}
	total := new(diag.Counts)
	out.sum.Counts = total
	err = pingpong.Run(ctx, f.Options, func(size int, elapsed time.Duration) {
		if total.Sent == 0 {
			out.printf("%-8s%-8s%-9s%-10s%8s%10s%13s%13s\n", "bytes", "#sent", "#ack", "total", "time", "MB/sec", "usec/xfer", "Mxfers/sec")
		}
		n, transfers := uint64(f.Iterations), 2*int64(f.Iterations)
		us := float64(diag.InMicros(max(elapsed, 1))) / float64(transfers)
		mbPerSecond := float64(size) / us
		out.printf("%-8d%-8d=%-8d%-10d%7.2fs%10.2f%13.2f%13.2f\n", size, n, n, transfers*int64(size), elapsed.Seconds(), mbPerSecond, us, 1/us)
		row := pingpongJSON{size, diag.Counts{Sent: n, Received: n}, diag.InSeconds(elapsed), 2 * us, mbPerSecond * 8 / 1e3}
		out.event("pingpong", row)
		total.Add(row.Counts)
	})
	switch call, _ := errors.AsType[*os.SyscallError](err); {
	case err == nil || ctx.Err() != nil:
		return nil
	case !began || call != nil && call.Syscall == "bind":
		return err
	}
	return diag.PeerError{Err: err}
}
