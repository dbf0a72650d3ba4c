package rxd

// KnownAddresses returns the size of the table of addresses.
func (e *Endpoint) KnownAddresses() int { return e.peers.byAddr.Len() }
