//go:build !linux

package hostnet

// A Network is the host's one network.
type Network struct{}

// Current returns the host's network.
func Current() *Network { return new(Network) }

// Do runs f.
func (n *Network) Do(f func() error) error { return f() }

// Close does nothing.
func (n *Network) Close() {}

// CurrentID identifies the one network that there is.
func CurrentID() ID { return 0 }

// FollowInterface does nothing, since news of interfaces comes only on Linux.
func FollowInterface(string, func(uint32)) (stop func()) { return func() {} }
