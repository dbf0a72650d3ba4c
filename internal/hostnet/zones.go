package hostnet

import (
	"net"
	"strconv"
	"time"
)

// Zones tells the two ways to write the zone of a link-local address. Its owner
// makes one call at a time.
type Zones struct {
	Network *Network

	interfaces []net.Interface
	listedAt   time.Time
}

// Spellings returns the name and the index of the interface that zone stands
// for. If there is none, both are zone.
func (z *Zones) Spellings(zone string) (name, index string) {
	if time.Since(z.listedAt) > time.Second { // Interfaces come and go.
		z.listedAt = time.Now()
		_ = z.Network.Do(func() error {
			list, err := net.Interfaces()
			if err == nil {
				z.interfaces = list
			}
			return err
		})
	}
	name, index = zone, zone
	number, _ := strconv.Atoi(zone)
	for _, ifi := range z.interfaces {
		switch {
		case ifi.Name == zone: // A name may be all digits, and then comes first.
			return zone, strconv.Itoa(ifi.Index)
		case ifi.Index == number:
			name = ifi.Name
		}
	}
	return name, index
}
