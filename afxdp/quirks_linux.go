package afxdp

import (
	"errors"
	"os"

	"github.com/udpfab/udpfab/afxdp/internal/xsk"
	"github.com/udpfab/udpfab/internal/netdev"
)

// quirks holds what a driver requires and does not advertise. A driver that
// refuses gives only an errno, so this is the way to name the true reason, and
// to name it before the attempt.
type quirks struct {
	// maxMTU is the most that XDP takes in one buffer, if that is less than
	// what fits a page.
	maxMTU int
	// halfQueues says that XDP needs a spare transmit queue for each in use.
	halfQueues bool
	// noLRO and noHardwareGRO say that XDP is refused while that is on.
	noLRO, noHardwareGRO bool
	// fitsMaxMTU says that zero-copy needs a chunk to hold the device's
	// largest MTU, and not only the current one.
	fitsMaxMTU bool
	// smallChunks says that zero-copy is known to work with 2 KiB chunks.
	// Some other drivers round the room in a chunk down to whole KiB, and then
	// cut or drop ordinary frames.
	smallChunks bool
	// builtInOnly says that zero-copy is wrong in a loadable module. virtio_net
	// finds its transmit header by virt_to_page, which fails for a module's data,
	// and so sends whatever lies at some other address.
	builtInOnly bool
}

// intelMaxMTU is what fits the 3 KiB buffers of Intel's drivers.
const intelMaxMTU = 3072 - linkOverhead

// driverQuirks follows the drivers' source in Linux 7.3.
var driverQuirks = map[string]quirks{
	"ena":        {halfQueues: true},
	"gve":        {maxMTU: 2032, halfQueues: true, noHardwareGRO: true, fitsMaxMTU: true},
	"hv_netvsc":  {noLRO: true},
	"i40e":       {maxMTU: intelMaxMTU, smallChunks: true},
	"ice":        {maxMTU: intelMaxMTU, smallChunks: true},
	"igb":        {maxMTU: intelMaxMTU},
	"igc":        {maxMTU: 1500},
	"ixgbe":      {maxMTU: intelMaxMTU, noLRO: true},
	"mlx5_core":  {noLRO: true, noHardwareGRO: true, smallChunks: true},
	"virtio_net": {smallChunks: true, builtInOnly: true},
}

// singleBufferMTU returns the largest MTU at which a NIC's driver runs XDP
// without multi-buffer frames.
func singleBufferMTU(nic netdev.NIC) int {
	if limit := driverQuirks[nic.Driver].maxMTU; limit > 0 && os.Getpagesize() == 4096 {
		return limit
	}
	// The kernel keeps the end of the page for its struct skb_shared_info.
	const sharedInfo, ethernetHeader = 320, 14
	return os.Getpagesize() - xsk.Headroom - sharedInfo - ethernetHeader
}

// checkNative names what would make a NIC's driver refuse the XDP program.
func checkNative(nic netdev.NIC, multiBuffer bool) error {
	q, driver := driverQuirks[nic.Driver], driverName(nic)
	switch {
	case nic.Advertised && !nic.Native:
		return unsupported("%s has no native XDP as it is set up; Driver.Generic works without", driver)
	case !multiBuffer && nic.MTU > singleBufferMTU(nic):
		return unsupported("%s takes XDP up to an MTU of %d, and the MTU is %d; lower it, or set Driver.Generic",
			driver, singleBufferMTU(nic), nic.MTU)
	case q.halfQueues && nic.MaxQueues > 0 && 2*nic.TxQueues > nic.MaxQueues:
		return unsupported("%s takes XDP only with at most half of its %d queues in use, and %d are; see ethtool -L %s",
			driver, nic.MaxQueues, nic.TxQueues, nic.Name)
	case q.noLRO && nic.LRO:
		return unsupported("%s takes no XDP while LRO is on; run ethtool -K %s lro off", driver, nic.Name)
	case q.noHardwareGRO && nic.HardwareGRO:
		return unsupported("%s takes no XDP while hardware GRO is on; run ethtool -K %s rx-gro-hw off", driver, nic.Name)
	}
	return nil
}

// checkZeroCopy names what would make a NIC's driver refuse a zero-copy socket.
func checkZeroCopy(nic netdev.NIC, multiBuffer bool) error {
	const room = largeChunk - xsk.Headroom
	driver := driverName(nic)
	limit := min(room-linkOverhead, singleBufferMTU(nic))
	if multiBuffer {
		limit = nic.ZeroCopyParts*xsk.MinPart - linkOverhead
	}
	switch {
	case nic.Advertised && !nic.ZeroCopy:
		return unsupported("%s has no zero-copy support", driver)
	case nic.NoPlatformDMA:
		return unsupported("%s has zero-copy only if the virtual machine's host offers VIRTIO_F_ACCESS_PLATFORM", driver)
	case driverQuirks[nic.Driver].fitsMaxMTU && nic.MaxMTU+linkOverhead > room:
		return unsupported("%s has no zero-copy on a device that offers jumbo frames, and this one offers an MTU of %d",
			driver, nic.MaxMTU)
	case nic.MTU > limit:
		return unsupported("%s has zero-copy up to an MTU of %d, and the MTU is %d", driver, limit, nic.MTU)
	case driverQuirks[nic.Driver].builtInOnly && !isBuiltIn(nic.Driver):
		return unsupported("%s can lose every frame in zero-copy unless it is built into the kernel, and /sys does not show that it is", driver)
	}
	return nil
}

// isBuiltIn goes by the file initstate, which only a loadable module has.
func isBuiltIn(driver string) bool {
	dir := "/sys/module/" + driver
	_, errDir := os.Stat(dir)
	_, errState := os.Stat(dir + "/initstate")
	return errDir == nil && errors.Is(errState, os.ErrNotExist)
}
