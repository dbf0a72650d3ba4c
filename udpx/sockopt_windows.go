package udpx

import (
	"errors"
	"syscall"
)

type handle = syscall.Handle

const reuseOption = syscall.SO_REUSEADDR

// optionDontFragment is both IP_DONTFRAGMENT and IPV6_DONTFRAG in ws2ipdef.h.
const optionDontFragment = 14

func dontFragment(fd uintptr, v6 bool) error {
	return setIPOption(fd, v6, optionDontFragment, optionDontFragment, 1)
}

func bindToInterface(uintptr, bool, string) error { return errors.ErrUnsupported }

// setTrafficClass fails, because Windows would take the option and ignore it.
func setTrafficClass(uintptr, bool, int) error { return errors.ErrUnsupported }
