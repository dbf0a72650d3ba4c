//go:build !linux

package shm

import (
	"errors"
	"fmt"

	"github.com/udpfab/udpfab/udpx"
)

func open(udpx.Link, udpx.LinkConfig, bool) (udpx.Link, error) {
	return nil, fmt.Errorf("it needs Linux: %w", errors.ErrUnsupported)
}
