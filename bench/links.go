package main

import (
	"github.com/udpfab/udpfab/afxdp"
	"github.com/udpfab/udpfab/mrail"
	"github.com/udpfab/udpfab/shm"
	"github.com/udpfab/udpfab/udpx"
)

// driver returns the link that the job's variant names, or nil for the default.
func (j job) driver() udpx.Driver {
	switch j.Variant {
	case "nogso":
		return udpx.Sockets{NoGSO: true, NoGRO: true}
	case "stock": // What Linux grants a user without privileges.
		return udpx.Sockets{RecvBuffer: 208 << 10, SendBuffer: 208 << 10}
	case "xdp":
		return afxdp.Driver{Interface: j.NICs[0], Mode: afxdp.Copy}
	case "shm":
		return shm.Driver{Only: true}
	case "rails":
		var d mrail.Driver
		for _, name := range j.NICs {
			d.Rails = append(d.Rails, mrail.Rail{Interface: name})
		}
		return d
	}
	return nil
}
