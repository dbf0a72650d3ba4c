package decode

import (
	"bytes"
	"fmt"
	"strconv"

	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// bareMagic starts each datagram of "rxdping --dgram", which tests a path without rxd.
const bareMagic = "rxdp"

const portIPsec = 4500

// otherTraffic names a UDP datagram that is not rxd.
func otherTraffic(g *pcap.Datagram) string {
	const wireGuardData = "\x04\x00\x00\x00"
	switch src, dst := g.Src.Port(), g.Dst.Port(); {
	case bytes.HasPrefix(g.Data, []byte(bareMagic)):
		return "bare datagrams of rxdping --dgram, which do not use rxd"
	case bytes.HasPrefix(g.Data, []byte(wireGuardData)) && g.Len >= 32:
		return "WireGuard (encrypted; capture inside the tunnel)"
	case src == portIPsec || dst == portIPsec:
		return pcap.IPsec
	default:
		// A service's port is usually below the one that its client is given.
		return "UDP port " + strconv.Itoa(int(min(src, dst)))
	}
}

// Warnings says what keeps the results so far from being the whole story.
func (d *Decoder) Warnings() []string {
	var w []string
	warn := func(n uint64, noun, format string) {
		if n > 0 {
			w = append(w, fmt.Sprintf(format, Count(n, noun)))
		}
	}
	s := &d.file.Stats
	for _, err := range s.CutShort {
		w = append(w, err.Error())
	}
	warn(s.Dropped, "packet", "the capture's writer fell behind and missed %s")
	warn(s.Untimed, "frame", "the capture has no time for %s, so round trips are left out, and rates and stalls are not reliable")
	for _, link := range s.Unreadable.Sorted() {
		w = append(w, fmt.Sprintf("skipped %s: cannot read %s; %s", Count(link.Frames, "frame"), link.What, pcap.LinkAdvice))
	}
	warn(s.Incomplete, "datagram", "skipped %s with IP fragments missing: they were lost, or a filter on ports left them out")
	warn(s.Headless, "frame", "skipped %s that the snap length cut before the end of the headers; capture with -s 256 or more")
	warn(d.cut, "packet", "the capture's snap length cut the payload of %s; any further messages in a cut part are not counted")
	warn(d.inferred, "packet", "the snap length hid %s inside GSO or GRO trains; their numbers are inferred and their contents are not counted")
	warn(d.malformed, "packet", "could not parse %s")
	if d.opts.Keys == nil {
		warn(d.noKey, "encrypted packet", "only the headers of %s can be read; give --key-log to see messages, acks and resends")
	} else {
		warn(d.noKey, "encrypted packet", "the key log has no key for %s")
	}
	warn(d.wrongKey, "encrypted packet", "the logged key does not open %s: the key is wrong, or the bytes were altered")
	return w
}
