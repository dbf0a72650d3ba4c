package pcap

import "net/netip"

// A Problem is what an ICMP error reports, in the same words for IPv4 and IPv6.
type Problem string

// The problems.
const (
	PortUnreachable    Problem = "port unreachable"
	HostUnreachable    Problem = "host unreachable"
	NetworkUnreachable Problem = "network unreachable"
	Prohibited         Problem = "administratively prohibited"
	TooBig             Problem = "packet too big"
	HopsExceeded       Problem = "time to live exceeded"
	Undeliverable      Problem = "undeliverable" // for any other reason
)

// An ICMP is an error that a host or router sent about a datagram.
type ICMP struct {
	From, To   netip.Addr
	Problem    Problem
	Type, Code uint8
	MTU        int // with TooBig, if the sender gave it
	// Tunnel names the tunnel whose own packet the error is about. It is empty
	// if the error is about the datagram itself.
	Tunnel string
}

const icmpHeaderLen = 8

// icmp consumes the header of an ICMP error, which the packet at fault follows.
func (w *walk) icmp(version layer) layer {
	b := w.data
	if len(b) < icmpHeaderLen {
		return w.short()
	}
	e := ICMP{From: w.d.Src.Addr(), To: w.d.Dst.Addr(), Type: b[0], Code: b[1]}
	if version == layerICMP4 {
		e.Problem = problem4(e.Type, e.Code)
	} else {
		e.Problem = problem6(e.Type, e.Code)
	}
	if e.Problem == "" || w.d.ICMP != nil {
		return w.skip(OtherICMP)
	}
	if e.Problem == TooBig {
		e.MTU = int(be.Uint16(b[6:]))
	}
	w.r.icmp = e
	w.d.ICMP = &w.r.icmp
	return w.past(icmpHeaderLen, layerIP)
}

// problem4 reads the numbers of RFC 792 and RFC 1812. It returns "" for a message that is no error.
func problem4(kind, code uint8) Problem {
	const unreachable, timeExceeded, badParameter = 3, 11, 12
	switch {
	case kind == timeExceeded && code == 0:
		return HopsExceeded
	case kind == timeExceeded, kind == badParameter:
		return Undeliverable
	case kind != unreachable:
		return ""
	}
	switch code {
	case 0, 6, 11:
		return NetworkUnreachable
	case 1, 7, 12:
		return HostUnreachable
	case 3:
		return PortUnreachable
	case 4:
		return TooBig
	case 9, 10, 13:
		return Prohibited
	}
	return Undeliverable
}

// problem6 is like problem4, with the numbers of RFC 4443.
func problem6(kind, code uint8) Problem {
	const unreachable, tooBig, timeExceeded, badParameter = 1, 2, 3, 4
	switch {
	case kind == tooBig:
		return TooBig
	case kind == timeExceeded && code == 0:
		return HopsExceeded
	case kind == timeExceeded, kind == badParameter:
		return Undeliverable
	case kind != unreachable:
		return ""
	}
	switch code {
	case 0:
		return NetworkUnreachable
	case 1, 5, 6:
		return Prohibited
	case 3:
		return HostUnreachable
	case 4:
		return PortUnreachable
	}
	return Undeliverable
}
