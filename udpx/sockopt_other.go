//go:build !linux && !darwin && !windows

package udpx

import "errors"

func dontFragment(uintptr, bool) error { return errors.ErrUnsupported }

func bindToInterface(uintptr, bool, string) error { return errors.ErrUnsupported }

func setTrafficClass(uintptr, bool, int) error { return errors.ErrUnsupported }
func setMulticastTTL(uintptr, bool, int) error { return errors.ErrUnsupported }
func reuseAddr(uintptr) error                  { return errors.ErrUnsupported }
