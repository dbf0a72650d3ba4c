package udpx

import "testing"

// RefuseRebinding imitates a process without CAP_NET_RAW until the test ends.
func RefuseRebinding(t *testing.T, err error) {
	saved := rebind
	rebind = func(int, string) error { return err }
	t.Cleanup(func() { rebind = saved })
}
