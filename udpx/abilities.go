package udpx

// A Wrapper is a Link round another, whose optional interfaces it lets [As]
// find. It must pass Route.Port on in both directions.
type Wrapper interface {
	// Unwrap returns the link underneath, or nil to hide it.
	Unwrap() Link
}

// As returns the first link that is a T, of l and those that it wraps.
func As[T any](l Link) (T, bool) {
	for {
		if t, ok := l.(T); ok {
			return t, true
		}
		w, ok := l.(Wrapper)
		if !ok {
			var none T
			return none, false
		}
		l = w.Unwrap()
	}
}

// A PortOpener is a Link that can send and receive at spare ports beside its
// own. Switches choose among equal routes by a hash of the ports, so each port
// is a new draw of a route, in both directions.
type PortOpener interface {
	// OpenPort binds a port that the system chooses, at the link's address.
	// Route.Port names it.
	OpenPort() (uint16, error)
	// ClosePort frees such a port. Like Close, it ends the loan of what Recv
	// returned, and drops what has not been flushed.
	ClosePort(port uint16)
}

// An ICMPWatcher is a Link that can pass on the network's complaints.
type ICMPWatcher interface {
	// WatchICMP has report called for each ICMP error from now on, from inside
	// the link's other methods. quote is as much of the datagram's payload as the
	// error had, and is lent for the call. report must not use the link.
	WatchICMP(report func(e ICMPError, quote []byte))
}
