package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/addrtab"
)

const addressExample = "want HOST or HOST:PORT, such as 192.0.2.1, example.net:7471, ::1 or [::1]:7471"

// splitAddress reads an address whose host, port or both may be missing.
func splitAddress(s string) (host string, port uint16, err error) {
	s = strings.TrimSpace(s)
	host, service := s, strconv.Itoa(diag.DefaultPort)
	switch _, notIP := netip.ParseAddr(s); {
	case notIP == nil:
	case strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]"):
		host = s[1 : len(s)-1]
	case s != "" && strings.Trim(s, "0123456789") == "":
		host, service = "", s
	case strings.Contains(s, ":"):
		host, service, err = net.SplitHostPort(s)
		if err != nil {
			return "", 0, errors.New(addressExample)
		}
	}
	if _, notIP := netip.ParseAddr(host); notIP != nil && !isHostName(host) {
		return "", 0, errors.New(addressExample)
	}
	n, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return "", 0, errors.New("the port is not a number up to 65535; " + addressExample)
	}
	return host, uint16(n), nil
}

var hostNameForm = regexp.MustCompile(`^\w[\w.-]*$`)

// isHostName rules out what cannot be a name, such as 10.0.0.256, so that nobody
// waits for the resolver to say so.
func isHostName(s string) bool {
	return s == "" || hostNameForm.MatchString(s) && strings.Trim(s, "0123456789.") != ""
}

// A family holds the flags -4 and -6.
type family struct{ v4, v6 bool }

func (f *family) register(flags *pflag.FlagSet) {
	flags.BoolVarP(&f.v4, "ipv4", "4", false, "use IPv4 only")
	flags.BoolVarP(&f.v6, "ipv6", "6", false, "use IPv6 only")
}

func (f family) check() error {
	if f.v4 && f.v6 {
		return errors.New("-4 and -6 do not go together")
	}
	return nil
}

// resolve chooses among a name's addresses as an address vector does.
func (f family) resolve(ctx context.Context, host string) (netip.Addr, error) {
	ip, err := netip.ParseAddr(host)
	ips := []netip.Addr{ip}
	if err != nil {
		ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return ip, err
		}
	}
	ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool {
		return f.v4 && !ip.Unmap().Is4() || f.v6 && ip.Unmap().Is4()
	})
	switch {
	case len(ips) > 0:
		return addrtab.Choose(ips), nil
	case f.v4:
		return ip, errors.New("it has no IPv4 address, and -4 asks for one")
	}
	return ip, errors.New("it has no IPv6 address, and -6 asks for one")
}

// withZone gives a link-local address the zone that it needs, from -I if it has none.
func withZone(ip netip.Addr, iface string) (netip.Addr, error) {
	if ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "" {
		ip = ip.WithZone(iface)
		if iface == "" {
			return ip, fmt.Errorf("a link-local address needs its interface, such as %v%%eth0", ip)
		}
	}
	if _, notIndex := strconv.Atoi(ip.Zone()); ip.Zone() != "" && notIndex != nil {
		return ip, diag.CheckInterface(ip.Zone())
	}
	return ip, nil
}

// checkHost checks the form of a client's argument, without looking it up.
func checkHost(arg string) error {
	host, port, err := splitAddress(arg)
	if err == nil && (host == "" || port == 0) {
		return errors.New(addressExample)
	}
	return err
}

// hostName returns the name in a checked host, or "" if it has an address.
func hostName(arg string) string {
	host, _, _ := splitAddress(arg)
	if _, err := netip.ParseAddr(host); err == nil {
		return ""
	}
	return host
}

// canonicalHost gives all spellings of a checked host and its port the same text.
func canonicalHost(arg string) string {
	host, port, _ := splitAddress(arg)
	ip, err := netip.ParseAddr(host)
	if err == nil {
		return netip.AddrPortFrom(ip.Unmap(), port).String()
	}
	return net.JoinHostPort(strings.ToLower(host), strconv.Itoa(int(port)))
}

// minLookUpTime keeps a timeout that suits a fast network from failing a healthy resolver.
const minLookUpTime = time.Second

// lookUp returns the address of the server that a client's argument names.
func (f family) lookUp(ctx context.Context, arg, iface string, timeout time.Duration) (netip.AddrPort, error) {
	if err := checkHost(arg); err != nil {
		return netip.AddrPort{}, err
	}
	host, port, _ := splitAddress(arg) // it has just been checked
	ctx, cancel := context.WithTimeout(ctx, max(timeout, minLookUpTime))
	defer cancel()
	ip, err := f.resolve(ctx, host)
	switch {
	case err != nil:
	case ip.IsMulticast():
		err = errors.New("a multicast group is not a server")
	case ip == netip.IPv4Unspecified(): // a server prints this address; ping takes it for this host too
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	case ip == netip.IPv6Unspecified():
		ip = netip.IPv6Loopback()
	default:
		ip, err = withZone(ip, iface)
	}
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.AddrPortFrom(ip, port), nil
}

// listenAddress reads a server's argument.
func (f family) listenAddress(ctx context.Context, arg, iface string) (string, error) {
	host, port, err := splitAddress(arg)
	switch {
	case err != nil:
	case host != "":
		var ip netip.Addr
		ip, err = f.resolve(ctx, host)
		if err == nil {
			ip, err = withZone(ip, iface)
		}
		host = ip.String()
	case f.v4:
		host = "0.0.0.0"
	}
	if err != nil {
		return "", fmt.Errorf("address %q: %w", arg, err)
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port))), nil
}
