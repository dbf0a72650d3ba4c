package udpx

import (
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// zones translates between the names and indexes of interfaces. It asks
// through the link's socket, which knows its own network namespace.
type zones struct {
	fd      int
	indexes hostnet.Cache[string, uint32]
	names   hostnet.Cache[uint32, string]
}

// zoneLife is short, because interfaces come and go.
const zoneLife = time.Second

// index returns 0 for an empty name.
func (z *zones) index(name string) (uint32, error) {
	if name == "" {
		return 0, nil
	}
	if index, ok := z.indexes.Get(name); ok {
		return index, nil
	}
	index, err := hostnet.InterfaceIndex(z.fd, name)
	if err == nil {
		z.indexes.Put(name, index, zoneLife)
		return index, nil
	}
	if n, err := strconv.ParseUint(name, 10, 32); err == nil {
		return uint32(n), nil
	}
	return 0, fmt.Errorf("interface %q: %w", name, err)
}

func (z *zones) name(index uint32) string {
	if name, ok := z.names.Get(index); ok {
		return name
	}
	var req unix.Ifreq
	req.SetUint32(index)
	if unix.IoctlIfreq(z.fd, unix.SIOCGIFNAME, &req) != nil {
		return strconv.FormatUint(uint64(index), 10)
	}
	z.names.Put(index, req.Name(), zoneLife)
	return req.Name()
}
