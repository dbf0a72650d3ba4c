//go:build !linux && !darwin && !windows

package udpx

import (
	"errors"
	"fmt"
)

func dontFragment(uintptr, bool) error { return errors.ErrUnsupported }

func bindToInterface(_ uintptr, _ bool, name string) error {
	return fmt.Errorf("bind to interface %q: %w", name, errors.ErrUnsupported)
}

func setTrafficClass(uintptr, bool, int) error { return errors.ErrUnsupported }
func setMulticastTTL(uintptr, bool, int) error { return errors.ErrUnsupported }
func reuseAddr(uintptr) error                  { return errors.ErrUnsupported }
