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

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/internal/addrtab"
)

const addressExample = "want HOST or HOST:PORT, such as 192.0.2.1, example.net:7471, ::1 or [::1]:7471"

// An address is a host's name or its IP, or neither, and a port.
type address struct {
	name string
	ip   netip.Addr
	port uint16
}

// parseAddress reads an address whose host, port or both may be missing.
func parseAddress(s string) (a address, err error) {
	s = strings.TrimSpace(s)
	host, service := s, strconv.Itoa(diag.DefaultPort)
	switch _, notIP := netip.ParseAddr(s); {
	case notIP == nil:
	case strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]"):
		host = s[1 : len(s)-1]
	case number.MatchString(s):
		host, service = "", s
	case strings.Contains(s, ":"):
		host, service, err = net.SplitHostPort(s)
	}
	a.ip, _ = netip.ParseAddr(host)
	if !a.ip.IsValid() {
		a.name = host
	}
	if addressRange.MatchString(a.name) && strings.Contains(a.name, "-") {
		return address{}, errors.New("write a range of addresses as 192.0.2.[1-4], in a hosts file")
	}
	if err != nil || !isHostName(a.name) {
		return address{}, errors.New(addressExample)
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return address{}, errors.New("the port is not a number up to 65535; " + addressExample)
	}
	a.port = uint16(port)
	return a, nil
}

// parseHost reads a client's argument, which needs a host and cannot have port 0.
func parseHost(s string) (address, error) {
	a, err := parseAddress(s)
	if err == nil && (a.name == "" && !a.ip.IsValid() || a.port == 0) {
		return address{}, errors.New(addressExample)
	}
	return a, err
}

var (
	hostNameForm = regexp.MustCompile(`^\w[\w.-]*$`)
	addressRange = regexp.MustCompile(`^[\d-]+(\.[\d-]+){3,}$`)
)

// isHostName rules out what cannot be a name, such as 10.0.0.256, so that nobody
// waits for the resolver to say so.
func isHostName(s string) bool {
	return s == "" || hostNameForm.MatchString(s) && strings.Trim(s, "0123456789.") != ""
}

// A family holds the flags -4 and -6.
type family struct{ v4, v6 bool }

// resolve chooses among a name's addresses as an address vector does. It gives a
// link-local address the zone that it needs, from iface if it has none.
func (f family) resolve(ctx context.Context, a address, iface string) (ip netip.Addr, err error) {
	ips := []netip.Addr{a.ip}
	if !a.ip.IsValid() {
		ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", a.name)
	}
	ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool {
		return f.v4 && !ip.Unmap().Is4() || f.v6 && ip.Unmap().Is4()
	})
	switch {
	case err != nil:
		return ip, err
	case len(ips) == 0 && f.v4:
		return ip, errors.New("it has no IPv4 address, and -4 asks for one")
	case len(ips) == 0:
		return ip, errors.New("it has no IPv6 address, and -6 asks for one")
	}
	ip = addrtab.Choose(ips)
	if ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "" {
		ip = ip.WithZone(iface)
		if iface == "" {
			return ip, fmt.Errorf("a link-local address needs its interface, such as %v%%eth0", ip)
		}
	}
	if ip.Zone() != "" && !number.MatchString(ip.Zone()) {
		_, err = findInterfaces(ip.Zone())
	}
	return ip, err
}

// minLookUpTime keeps a timeout that suits a fast network from failing a healthy resolver.
const minLookUpTime = time.Second

// lookUp returns the server that a client's argument names.
func (f family) lookUp(ctx context.Context, arg, iface string, timeout time.Duration) (diag.Target, error) {
	a, err := parseHost(arg)
	if err != nil {
		return diag.Target{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, max(timeout, minLookUpTime))
	defer cancel()
	ip, err := f.resolve(ctx, a, iface)
	switch {
	case err != nil:
		return diag.Target{}, err
	case ip.IsMulticast():
		return diag.Target{}, errors.New("a multicast group is not a server")
	case ip == netip.IPv4Unspecified(): // a server prints this address; ping takes it for this host too
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	case ip == netip.IPv6Unspecified():
		ip = netip.IPv6Loopback()
	}
	return diag.Target{Addr: netip.AddrPortFrom(ip, a.port), Name: a.name}, nil
}

// listenAddress reads a server's argument.
func (f family) listenAddress(ctx context.Context, arg, iface string) (string, error) {
	a, err := parseAddress(arg)
	switch {
	case err != nil:
	case a.name != "" || a.ip.IsValid():
		a.ip, err = f.resolve(ctx, a, iface)
	case f.v4:
		a.ip = netip.IPv4Unspecified()
	default:
		return fmt.Sprint(":", a.port), nil
	}
	return netip.AddrPortFrom(a.ip, a.port).String(), err
}
