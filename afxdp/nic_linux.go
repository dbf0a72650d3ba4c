package afxdp

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/udpfab/udpfab/afxdp/internal/filter"
	"github.com/udpfab/udpfab/afxdp/internal/netdev"
	"github.com/udpfab/udpfab/afxdp/internal/xsk"
)

// A nic is a device that has this process's XDP program and frame memory. The
// links of several interfaces share it if those are VLANs on the same device.
// Except where noted, its methods need the registry's lock.
type nic struct {
	info    netdev.NIC // as it was once the program was attached
	layout  xsk.Config
	generic bool
	pool    *xsk.Pool
	filter  *filter.Filter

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

func openNIC(info netdev.NIC, layout xsk.Config, generic bool) (*nic, error) {
	n := &nic{info: info, layout: layout, generic: generic}
	if err := n.start(); err != nil {
		n.close()
		return nil, err
	}
	registry.nics = append(registry.nics, n)
	return n, nil
}

// start attaches last: that resets some NICs, which a failure should not cost.
func (n *nic) start() (err error) {
	n.filter, err = filter.Load(filter.Config{
		Ifindex:        n.info.Index,
		Ports:          len(n.layout.Rings),
		Queues:         n.layout.Queues,
		MaxFrame:       n.layout.MaxFrame,
		MultiBuffer:    n.layout.MultiBuffer,
		PassUnfinished: !n.layout.ZeroCopy && !n.takesUnfinished(),
	})
	if err != nil {
		return explainLoad(err, kernelRelease())
	}
	n.pool, err = xsk.Open(n.layout)
	if err != nil {
		return explainBind(err, n.info, n.layout.ZeroCopy)
	}
	if err := n.filter.Attach(n.generic); err != nil {
		return explainAttach(err, n.info)
	}
	attached, err := netdev.LookupNIC(n.info.Index)
	if err != nil {
		return fmt.Errorf("look the device up again: %w", err)
	}
	n.info = attached
	return nil
}

// takesUnfinished reports whether links accept frames whose checksum was left
// to a device, as a socket's are when they cross a veth. Under a native program
// the other end of a veth splits its trains, so each frame is one datagram.
func (n *nic) takesUnfinished() bool { return n.info.Driver == "veth" && !n.generic }

// prefersSocketTrains reports whether a long train leaves faster through the
// kernel socket than as frames. In copy mode each frame costs the kernel as much
// as a whole train does. Zero-copy is beaten only by a device that splits trains.
func (n *nic) prefersSocketTrains() bool { return !n.layout.ZeroCopy || n.info.UDPSegmentation }

// shortfall says what the NIC does less well than it could, if anything. It
// needs no lock.
func (n *nic) shortfall() (reasons string) {
	// These are not bound after the fact. virtio_net takes them away again with
	// the program, and cannot release a socket on a queue that it no longer has.
	if n.info.RxQueues > n.layout.Queues {
		reasons = fmt.Sprintf("%s added queues for the XDP program, and their traffic comes by the socket; "+
			"put all queues to use beforehand with ethtool -L", n.info.Name)
	}
	if chunks := n.layout.RxChunks(); n.layout.ZeroCopy && chunks < n.info.RxRing {
		reasons = joinReasons(reasons, fmt.Sprintf("to save memory, the receive rings of %s are filled to %d of %d entries; "+
			"set Driver.Frames to fill them, or use fewer queues", n.info.Name, chunks, n.info.RxRing))
	}
	return reasons
}

// admits reports why the NIC cannot take that many more links of a kind.
func (n *nic) admits(zeroCopy, generic bool, links int) error {
	switch free, all := n.pool.Free(), len(n.layout.Rings); {
	case zeroCopy != n.layout.ZeroCopy:
		return fmt.Errorf("this process already has the interface open as %s", linkName(n.layout.ZeroCopy))
	case generic != n.generic:
		return fmt.Errorf("this process already has the interface open with Driver.Generic %t", n.generic)
	case free == 0:
		return fmt.Errorf("the interface has all of its %d endpoints; raise Driver.Endpoints for the first", all)
	case free < links:
		return fmt.Errorf("the interface has room for %d more contexts, not %d; raise Driver.Endpoints for the first endpoint", free, links)
	}
	return nil
}

// takePort returns a port whose sockets the program knows.
func (n *nic) takePort() (*xsk.Port, error) {
	port, err := n.pool.Take()
	if err != nil {
		return nil, err
	}
	for q := range n.layout.Queues {
		if err := n.filter.SetSocket(port.Index(), q, port.FD(q)); err != nil {
			port.Release()
			return nil, fmt.Errorf("hand a socket to the XDP program: %w", err)
		}
	}
	return port, nil
}

// closeIdleNICs closes the NICs that have no link.
func closeIdleNICs() {
	registry.nics = slices.DeleteFunc(registry.nics, func(n *nic) bool {
		idle := n.pool.Free() == len(n.layout.Rings)
		if idle {
			n.close()
		}
		return idle
	})
}

func (n *nic) close() {
	if n.filter != nil {
		n.filter.Close()
	}
	if n.pool != nil {
		n.pool.Close()
	}
}
