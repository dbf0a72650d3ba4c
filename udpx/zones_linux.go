package udpx

import (
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/hostnet"
)

// zones translates between the names and indexes of interfaces. It asks
// through the link's socket, which knows its own network namespace.
type zones struct {
	fd      int
	known   []zone
	expires clock.Instant // interfaces come and go
}

type zone struct {
	name  string
	index uint32
}

func (z *zones) fresh() []zone {
	if now := clock.Now(); now >= z.expires {
		z.known, z.expires = z.known[:0], now.Add(time.Second)
	}
	return z.known
}

// index returns 0 for an empty name.
func (z *zones) index(name string) (uint32, error) {
	if name == "" {
		return 0, nil
	}
	for _, k := range z.fresh() {
		if k.name == name {
			return k.index, nil
		}
	}
	index, err := hostnet.InterfaceIndex(z.fd, name)
	if err == nil {
		z.known = append(z.known, zone{name, index})
		return index, nil
	}
	if n, err := strconv.ParseUint(name, 10, 32); err == nil {
		return uint32(n), nil
	}
	return 0, fmt.Errorf("interface %q: %w", name, err)
}

func (z *zones) name(index uint32) string {
	for _, k := range z.fresh() {
		if k.index == index {
			return k.name
		}
	}
	var req unix.Ifreq
	req.SetUint32(index)
	if unix.IoctlIfreq(z.fd, unix.SIOCGIFNAME, &req) != nil {
		return strconv.FormatUint(uint64(index), 10)
	}
	z.known = append(z.known, zone{req.Name(), index})
	return req.Name()
}
