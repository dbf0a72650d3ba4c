package grpcfab

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/session"
)

// This file turns a target into the handles of its replicas, and keeps those up to date.

// A host is one entry of a target.
type host struct {
	name  string // empty if the entry is an address
	port  uint16
	addrs []netip.Addr // from the latest lookup that has succeeded
}

// parseTarget returns a target's entries, and the first as it was written.
func parseTarget(target string) (hosts []host, authority string, err error) {
	scheme, list, hasScheme := strings.Cut(target, ":///")
	if !hasScheme {
		list = target
	}
	if hasScheme && scheme != "dns" && scheme != "passthrough" || strings.Contains(list, "/") {
		return nil, "", fmt.Errorf("the target %q is not of the form host:port[,host:port...], with or without dns:///", target)
	}
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		h, ok := parseHost(entry)
		if !ok {
			return nil, "", fmt.Errorf("%q in the target is not a host and a port", entry)
		}
		hosts = append(hosts, h)
		authority = cmp.Or(authority, entry)
	}
	return hosts, authority, nil
}

// parseHost fills in what grpc-go does: the port 443, and this host.
func parseHost(entry string) (h host, ok bool) {
	name, port, err := net.SplitHostPort(entry)
	if err != nil {
		name, port, err = net.SplitHostPort(entry + ":443")
	}
	number, badPort := strconv.ParseUint(port, 10, 16)
	if entry == "" || err != nil || badPort != nil || number == 0 {
		return h, false
	}
	h.port = uint16(number)
	switch addr, notAddress := netip.ParseAddr(name); {
	case name == "" || addr.IsUnspecified():
		h.name = "localhost"
	case notAddress != nil:
		h.name = name
	default:
		h.addrs = []netip.Addr{addr}
	}
	return h, true
}

// Names are looked up now and then, and sooner when a replica has gone.
const (
	minLookupPause = 500 * time.Millisecond
	maxLookupPause = 30 * time.Second
)

// followNames runs until the client closes.
func (c *Client) followNames(hosts []host) {
	life := c.node.Context()
	defer c.replicas.change(func() {}) // The calls that wait learn of the end.
	for {
		var failure error
		handles := make(map[av.Addr]bool)
		for i := range hosts {
			h := &hosts[i]
			if h.name != "" {
				if addrs, err := c.lookUp(life, "ip", h.name); err == nil {
					h.addrs = addrs
				} else {
					failure = err
				}
			}
			table := (*addrtab.Table)(c.node.Endpoint().AV())
			for _, addr := range h.addrs {
				handles[av.Addr(table.InsertNamed(addrtab.Canonical(netip.AddrPortFrom(addr, h.port)), h.name))] = true
			}
		}
		c.setReplicas(handles, failure)
		if !session.Pause(life, minLookupPause, nil) || !session.Pause(life, maxLookupPause, c.replicas.lookAgain) {
			return
		}
	}
}
