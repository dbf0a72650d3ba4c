package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/afxdp"
	"github.com/udpfab/udpfab/capture"
	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/mrail"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/shm"
	"github.com/udpfab/udpfab/udpx"
)

var (
	linkNames = []string{"sockets", "xdp", "xdp-zerocopy", "xdp-copy", "shm"}
	xdpModes  = map[string]afxdp.Mode{"xdp": afxdp.Best, "xdp-zerocopy": afxdp.ZeroCopy, "xdp-copy": afxdp.Copy}
)

// endpointFlags say how to open an endpoint, on a client or a server.
type endpointFlags struct {
	out *printer
	family
	wire, link, iface         string
	rails                     []string
	dscp, paths               int
	loss                      float64 // of the packets sent, in the demo
	secretFiles               []string
	cert, key, ca, serverName string
	keyLog, pcap              string
}

// register adds the flags that the demo has too.
func (f *endpointFlags) register(flags *pflag.FlagSet) {
	f.wire = "native"
	flags.Var(choiceValue(&f.wire, "native", "libfabric"), "wire", "the wire format, the same at both ends: native or libfabric")
	flags.Var(choiceValue(&f.link, linkNames...), "link", "force a link, or fail: "+oneOf(linkNames))
	flags.Var(value[int]{&f.dscp, "CODE", parseDSCP}, "dscp", "mark this end's packets with a code point: 0 to 63, or a name such as af31 or ef")
	flags.Var(countValue(&f.paths, 1, wire.MaxPaths), "paths", "stripe over N source ports, which a network may route apart: 1 to 8")
	f.registerBasic(flags)
}

// registerBasic adds the flags that mesh has too.
func (f *endpointFlags) registerBasic(flags *pflag.FlagSet) {
	flags.BoolVarP(&f.v4, "ipv4", "4", false, "use IPv4 only")
	flags.BoolVarP(&f.v6, "ipv6", "6", false, "use IPv6 only")
	flags.StringArrayVar(&f.secretFiles, "secret-file", nil, "encrypt with the secret in `FILE`; any further secrets or files are accepted too")
	flags.Var(textValue(&f.cert, "FILE", "a PEM file, such as node.pem"), "cert", "prove the certificate in FILE by TLS, and encrypt; any intermediates follow it")
	flags.Var(textValue(&f.key, "FILE", "a PEM file, such as node.key"), "key", "the certificate's private key, unless that is in the --cert file")
	flags.Var(textValue(&f.ca, "FILE", "a PEM file, such as ca.pem"), "ca", "accept only peers with a certificate from an authority in FILE")
	flags.Var(textValue(&f.serverName, "NAME", "a name, such as node1.example"), "server-name", "expect NAME in a server's certificate, in place of the host as given")
	flags.Var(textValue(&f.keyLog, "FILE", "a file name, such as keys.log"), "key-log", "append session keys to FILE, for decode --key-log; this gives up secrecy")
	f.registerCapture(flags)
}

func (f *endpointFlags) registerCapture(flags *pflag.FlagSet) {
	flags.Var(textValue(&f.pcap, "FILE", "a file name, such as run.pcapng"), "pcap", "record this end's packets in FILE, as pcapng")
}

func (f *endpointFlags) registerInterfaces(flags *pflag.FlagSet) {
	flags.VarP(textValue(&f.iface, "NAME", "an interface, such as eth0"), "interface", "I", "use only this interface; add --link xdp for AF_XDP")
	flags.Var(value[[]string]{&f.rails, "LIST", func(s string) ([]string, error) {
		rails := slices.Clone(f.rails)
		for rail := range strings.SplitSeq(s, ",") {
			rail = strings.TrimSpace(rail)
			if rail == "" || slices.Contains(rails, rail) || len(rails) == mrail.MaxRails {
				return nil, fmt.Errorf("want up to %d different interfaces or local addresses, such as eth0,eth1", mrail.MaxRails)
			}
			rails = append(rails, rail)
		}
		return rails, nil
	}}, "rails", "stripe over several interfaces or local addresses, such as eth0,eth1")
}

func (f *endpointFlags) check() error {
	switch {
	case f.iface != "" && f.rails != nil:
		return errors.New("-I and --rails do not go together: list every interface in --rails")
	case f.link == "shm" && (f.iface != "" || f.rails != nil):
		return errors.New("--link shm uses no interface, so it goes with neither -I nor --rails")
	case f.link == "shm" && f.dscp != 0:
		return errors.New("--link shm sends no IP packets, so there is nothing for --dscp to mark")
	case f.secretFiles != nil && f.certified():
		return errors.New("--secret-file and --cert do not go together: choose one")
	case f.wire == "libfabric" && f.encrypted():
		return errors.New("--wire libfabric cannot carry --secret-file or --cert: that wire has no encryption")
	case f.wire == "libfabric" && f.rails != nil:
		return errors.New("--wire libfabric cannot use --rails: its sessions have one path")
	case f.paths > 1 && (f.wire == "libfabric" || f.rails != nil || f.link == "shm"):
		return errors.New("--paths needs spare UDP ports, so it goes with none of --wire libfabric, --rails and --link shm")
	case f.keyLog != "" && !f.encrypted():
		return errors.New("--key-log needs --secret-file or --cert: without them there are no keys")
	case f.pcap == "-":
		return errors.New("--pcap needs a file, such as run.pcapng: the results take standard output")
	case f.certified() && f.cert == "":
		return errors.New("--key, --ca and --server-name need --cert: both ends prove a certificate")
	case f.certified() && f.ca == "":
		return errors.New("--cert needs --ca, the authority by which to check the other end")
	case f.v4 && f.v6:
		return errors.New("-4 and -6 do not go together")
	}
	return nil
}

func (f *endpointFlags) certified() bool { return cmp.Or(f.cert, f.key, f.ca, f.serverName) != "" }
func (f *endpointFlags) encrypted() bool { return f.secretFiles != nil || f.certified() }

// describeWire returns the clause that ends the description of a link, if it needs one.
func (f *endpointFlags) describeWire() string {
	switch {
	case f.encrypted():
		return ", encrypted"
	case f.wire == "libfabric":
		return ", libfabric wire"
	}
	return ""
}

// serveAdvice says what to check when a server does not answer.
func (f *endpointFlags) serveAdvice(server netip.AddrPort) string {
	command := strings.TrimSuffix(fmt.Sprint("rxdping serve ", server.Port()), fmt.Sprint(" ", diag.DefaultPort))
	if f.link == "shm" {
		return fmt.Sprintf("is %q running? The server needs --link shm too", command)
	}
	return fmt.Sprintf("is %q running on %v, and UDP port %d open?", command, server.Addr(), server.Port())
}

// credentialFiles returns the files that no output may replace.
func (f *endpointFlags) credentialFiles() []string {
	return append([]string{f.cert, f.key, f.ca}, f.secretFiles...)
}

// driver returns the links that the flags ask for, with no tap.
func (f *endpointFlags) driver() (udpx.Driver, error) {
	if f.link == "shm" {
		return shm.Driver{Only: true}, nil
	}
	if f.rails == nil {
		return f.interfaceDriver("-I", f.iface)
	}
	rails := make([]mrail.Rail, len(f.rails))
	for i, name := range f.rails {
		var err error
		rails[i].Addr, err = netip.ParseAddr(name)
		if err != nil {
			rails[i].Interface = name
		}
		rails[i].Driver, err = f.interfaceDriver("--rails", rails[i].Interface)
		if err != nil {
			return nil, err
		}
	}
	return mrail.Driver{Rails: rails}, nil
}

// interfaceDriver returns the link on an interface that the flag has named, or on any.
func (f *endpointFlags) interfaceDriver(flag, iface string) (udpx.Driver, error) {
	mode, xdp := xdpModes[f.link] // AF_XDP bypasses the host's firewall, so it takes an explicit --link.
	if iface != "" {
		if _, err := findInterfaces(iface); err != nil {
			return nil, fmt.Errorf("%s: %w", flag, err)
		}
	}
	switch {
	case !xdp:
		return f.sockets(iface), nil
	case iface == "":
		return nil, fmt.Errorf("--link %s needs an interface by name, such as %s eth0", f.link, flag)
	}
	return afxdp.Driver{Interface: iface, Mode: mode, Sockets: f.sockets(iface)}, nil
}

func (f *endpointFlags) sockets(iface string) udpx.Sockets {
	if runtime.GOOS != "linux" && runtime.GOOS != "darwin" {
		iface = "" // Other systems cannot bind a socket to an interface.
	}
	return udpx.Sockets{DSCP: f.dscp, Interface: iface}
}

// open checks the flags, opens their files, and starts the run's clock. It returns
// the configuration that they ask for.
func (f *endpointFlags) open() (cfg rxd.Config, err error) {
	f.out.start = time.Now()
	if err := f.check(); err != nil {
		return cfg, err
	}
	cfg.Driver, err = f.driver()
	if err != nil {
		return cfg, err
	}
	cfg.Paths, cfg.Driver = f.paths, diag.Lossy(cfg.Driver, f.loss)
	if f.wire == "libfabric" {
		cfg.Wire = rxd.Libfabric
	}
	if err := cmp.Or(f.readSecrets(&cfg), f.readCertificates(&cfg)); err != nil {
		return cfg, err
	}
	if f.keyLog != "" {
		file, err := createPrivate(f.keyLog, f.credentialFiles())
		if err != nil {
			return cfg, fmt.Errorf("--key-log: %w", err)
		}
		cfg.KeyLog, f.out.closers = file, append(f.out.closers, file.Close)
	}
	cfg.Driver, err = f.tap(cfg.Driver)
	return cfg, err
}

// tap wraps a driver so that its packets go to the --pcap file, if there is one.
func (f *endpointFlags) tap(d udpx.Driver) (udpx.Driver, error) {
	if f.pcap == "" {
		return d, nil
	}
	file, err := createPrivate(f.pcap, append(f.credentialFiles(), f.keyLog))
	if err != nil {
		return nil, fmt.Errorf("--pcap: %w", err)
	}
	// The file is left as it was until a link has opened. A run that cannot have its
	// port thus spares the capture of the run that has it.
	var once sync.Once
	var notEmptied error
	begun := false
	tap := capture.NewTap(diag.Wrapper{Inner: d, Wrap: func(l udpx.Link) udpx.Link {
		once.Do(func() {
			begun = true
			if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
				notEmptied = os.Truncate(f.pcap, 0) // Windows cannot truncate through a handle that appends.
			}
		})
		return l
	}}, file)
	f.out.closers = append(f.out.closers, func() error {
		if !begun {
			return file.Close() // Closing the tap would write a header.
		}
		if err := errors.Join(notEmptied, tap.Close(), file.Close()); err != nil {
			return fmt.Errorf("--pcap: %w", err)
		}
		if s := tap.Stats(); s.Dropped > 0 {
			f.out.warnf("%s lacks %d of %d packets, which came faster than they could be written", f.pcap, s.Dropped, s.Dropped+s.Written)
		}
		return nil
	})
	return tap, nil
}
