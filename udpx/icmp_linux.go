package udpx

import (
	"cmp"

	"golang.org/x/sys/unix"
)

// An errorQueue reads the ICMP errors that the kernel keeps for a socket with
// IP_RECVERR.
//
// Each error also makes the socket's next call fail, whatever peer that call is
// for. That tells us when to read, at no cost while there are none. It also means
// that a failed send may be innocent, and must be tried again.
type errorQueue struct {
	report  func(ICMPError, []byte)
	armedAt uint64 // the socket's RxCalls at the last Arm

	iovec   unix.Iovec
	name    sockaddr
	control control
	quote   [maxQuote]byte
}

const (
	// maxQuote holds any protocol's header.
	maxQuote = 128
	// errorBudget bounds one reading, so that a flood cannot hold up a poll.
	errorBudget = 64
	// maxSendRetries is how often in a row errors may spoil one send. After
	// that the train fails, and a flood costs what a loss does.
	maxSendRetries = 16
)

// WatchICMP implements [ICMPWatcher].
func (l *socketLink) WatchICMP(report func(ICMPError, []byte)) {
	l.icmp = &errorQueue{report: report}
	l.want(unix.SOL_IP, unix.IP_RECVERR, "no ICMP errors, for want of IP_RECVERR")
	if l.v6 {
		l.want(unix.SOL_IPV6, unix.IPV6_RECVERR, "no ICMP errors, for want of IPV6_RECVERR")
	}
}

// mayBeICMP reports whether the kernel turns some ICMP error into errno.
func mayBeICMP(errno unix.Errno) bool {
	switch errno {
	case unix.ECONNREFUSED, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EHOSTDOWN, unix.ENONET,
		unix.EACCES, unix.EMSGSIZE, unix.ENOPROTOOPT, unix.EOPNOTSUPP, unix.EPROTO:
		return true
	}
	return false
}

// spoiledSend reports whether a send that failed should be tried again. The first
// failure always is: a full socket keeps no error, and still fails the call.
func (l *socketLink) spoiledSend(errno unix.Errno) bool {
	if l.icmp == nil || !mayBeICMP(errno) {
		return false
	}
	found := l.readErrors(l.fd)
	if l.tx.retries == 0 || found && l.tx.retries < maxSendRetries {
		l.tx.retries++
		return true
	}
	l.tx.retries = 0
	return false
}

// readErrorsIfIdle reads the queue if nothing has arrived since the last Arm. An
// error whose announcement was missed would otherwise end every sleep at once.
func (l *socketLink) readErrorsIfIdle() (found bool) {
	q := l.icmp
	if q == nil {
		return false
	}
	idle := q.armedAt == l.stats.RxCalls
	q.armedAt = l.stats.RxCalls
	return idle && l.readErrors(l.fd)
}

// readErrors empties a socket's queue, and reports whether the network had said anything.
func (l *socketLink) readErrors(fd int) (found bool) {
	q := l.icmp
	if q == nil {
		return false
	}
	setIovec(&q.iovec, q.quote[:])
	for range errorBudget {
		m := unix.Msghdr{Name: &q.name[0], Namelen: uint32(len(q.name)), Iov: &q.iovec, Iovlen: 1, Control: &q.control.bytes[0]}
		m.SetControllen(len(q.control.bytes))
		size, errno := recvError(fd, &m)
		if errno != 0 {
			break
		}
		e, fromNetwork := q.parse(int(m.Controllen), &l.zones)
		found = found || fromNetwork
		if e.Kind != 0 {
			q.report(e, q.quote[:size])
		}
	}
	return found
}

const otherCodes = -1

// icmpKinds goes by family, type and code, as in RFC 792, RFC 1812 and RFC 4443.
var icmpKinds = map[uint8]map[uint8]map[int]ICMPKind{
	unix.SO_EE_ORIGIN_ICMP: {
		3: {
			0: NetUnreachable, 6: NetUnreachable, 11: NetUnreachable,
			2: PortClosed, 3: PortClosed, // A host without UDP has no open port either.
			9: Prohibited, 10: Prohibited, 13: Prohibited, 14: Prohibited, 15: Prohibited,
			4: TooBig, otherCodes: HostUnreachable,
		},
		11: {0: HopsExceeded},
	},
	unix.SO_EE_ORIGIN_ICMP6: {
		1: {0: NetUnreachable, 1: Prohibited, 5: Prohibited, 6: Prohibited, 4: PortClosed, otherCodes: HostUnreachable},
		2: {otherCodes: TooBig},
		3: {0: HopsExceeded},
	},
}

// parse reads the struct sock_extended_err, and the address after it, in the
// first size bytes of the control messages.
func (q *errorQueue) parse(size int, z *zones) (e ICMPError, fromNetwork bool) {
	const originAt, typeAt, codeAt, infoAt, offenderAt = 4, 5, 6, 8, 16
	for at := 0; at+unix.SizeofCmsghdr <= size; {
		level, kind, data, next := q.control.at(at)
		at = next
		isError := level == unix.SOL_IP && kind == unix.IP_RECVERR || level == unix.SOL_IPV6 && kind == unix.IPV6_RECVERR
		if !isError || len(data) < offenderAt+unix.SizeofSockaddrInet4 {
			continue
		}
		kinds, isICMP := icmpKinds[data[originAt]]
		if !isICMP {
			return e, false // It repeats why this host refused a send.
		}
		byCode := kinds[data[typeAt]]
		e.Kind = cmp.Or(byCode[int(data[codeAt])], byCode[otherCodes])
		var offender sockaddr
		copy(offender[:], data[offenderAt:])
		e.From, e.To = offender.get(z).Addr(), q.name.get(z)
		if e.Kind == TooBig {
			e.MTU = int(native.Uint32(data[infoAt:]))
		}
		return e, true
	}
	return e, false
}
