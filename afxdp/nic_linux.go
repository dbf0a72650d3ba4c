package afxdp

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/udpfab/udpfab/afxdp/internal/xsk"
	"github.com/udpfab/udpfab/internal/netdev"
)

// A nic is a device that has this process's XDP program and frame memory. The
// links of several interfaces share it if those are VLANs on the same device.
// Except where noted, its methods need the registry's lock.
type nic struct {
	info   netdev.NIC // as it was once the program was attached
	layout xsk.Config
	pool   *xsk.Pool

	// hasVLANs rules out checksum offload, and needs no lock. A device may not find
	// the UDP header behind a tag that it did not insert. And mlx5 reads the request
	// only from the first frame of a batch, so a queue's frames must all be alike.
	hasVLANs atomic.Bool
}

// findNIC returns the open nic that info describes, or nil. A program's id tells it
// from a device with its index in another namespace, or after it was deleted.
func findNIC(info netdev.NIC) *nic {
	for _, n := range registry.nics {
		if n.info.Index == info.Index && n.info.Program == info.Program && info.Program != 0 {
			return n
		}
	}
	return nil
}

// openNIC attaches last: that resets some NICs, which a failure should not cost.
func openNIC(info netdev.NIC, layout xsk.Config) (*nic, error) {
	pool, err := xsk.Open(layout)
	if errors.Is(err, xsk.ErrLoad) {
		return nil, explainLoad(err, kernelRelease())
	}
	if err != nil {
		return nil, explainBind(err, info, layout.ZeroCopy)
	}
	n := &nic{layout: layout, pool: pool}
	registry.nics = append(registry.nics, n) // After a failure, closeIdleNICs finds it there.
	if err := pool.Attach(); err != nil {
		return nil, explainAttach(err, info)
	}
	n.info, err = netdev.LookupNIC(info.Index)
	if err != nil {
		return nil, fmt.Errorf("look the device up again: %w", err)
	}
	return n, nil
}

// shortfalls says what the NIC does less well than it could, if anything. It
// needs no lock.
func (n *nic) shortfalls() (reasons []string) {
	// These are not bound after the fact. virtio_net takes them away again with
	// the program, and cannot release a socket on a queue that it no longer has.
	if n.info.RxQueues > n.layout.Queues {
		reasons = append(reasons, fmt.Sprintf("%s added queues for the XDP program, and their traffic comes by the socket; "+
			"put all queues to use beforehand with ethtool -L", n.info.Name))
	}
	if chunks := n.layout.RxChunks(); n.layout.ZeroCopy && chunks < n.info.RxRing {
		reasons = append(reasons, fmt.Sprintf("to save memory, the receive rings of %s are filled to %d of %d entries; "+
			"set Driver.Frames to fill them, or use fewer queues", n.info.Name, chunks, n.info.RxRing))
	}
	return reasons
}

// admits reports why the NIC cannot take that many more links of a kind.
func (n *nic) admits(zeroCopy, generic bool, links int) error {
	switch free, all := n.pool.Free(), len(n.layout.Rings); {
	case zeroCopy != n.layout.ZeroCopy:
		return fmt.Errorf("this process already has the interface open as %s", linkName(n.layout.ZeroCopy))
	case generic != n.layout.Generic:
		return fmt.Errorf("this process already has the interface open with Driver.Generic %t", n.layout.Generic)
	case free == 0:
		return fmt.Errorf("the interface has all of its %d endpoints; raise Driver.Endpoints for the first", all)
	case free < links:
		return fmt.Errorf("the interface has room for %d more contexts, not %d; raise Driver.Endpoints for the first endpoint", free, links)
	}
	return nil
}

// closeIdleNICs closes the NICs that have no link.
func closeIdleNICs() {
	registry.nics = slices.DeleteFunc(registry.nics, func(n *nic) bool {
		idle := n.pool.Free() == len(n.layout.Rings)
		if idle {
			n.pool.Close()
		}
		return idle
	})
}
