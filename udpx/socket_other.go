//go:build !linux

package udpx

func openNative(cfg socketConfig) (socket, error) { return openPortable(cfg) }

// setLinuxOptions has nothing to do: only Linux delivers other sockets' groups.
func setLinuxOptions(uintptr, bool) {}

// grantedRecvBuffer returns the size that was set, since other systems refuse
// a size rather than reduce it.
func grantedRecvBuffer(_ uintptr, set int) int { return set }
