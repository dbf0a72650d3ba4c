package capture

import (
	"bufio"
	"cmp"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/udpfab/udpfab/internal/frame"
)

// A fileWriter turns batches into pcapng. It keeps its first error, after which
// its buffer takes no more.
type fileWriter struct {
	out     *bufio.Writer    // ng takes it for its own buffer
	ng      *pcapgo.NgWriter // nil until the first batch
	ifaces  map[*source]int
	dropped uint64 // as the file last gave it
	err     error
	packet  []byte
}

func (f *fileWriter) check(err error) { f.err = cmp.Or(f.err, err) }

// write writes and flushes a batch, and the count of dropped datagrams if that has grown.
func (f *fileWriter) write(b *batch, dropped uint64) error {
	data := b.data
	for i := range b.trains {
		t := &b.trains[i]
		id, rest := f.iface(t.link), data[:t.len]
		// A mark would change a frame's hop limit, which looks like another capture point.
		template := frame.NewTemplate(frame.Flow{Src: t.src, Dst: t.dst, Unmarked: true})
		for range t.datagrams() {
			n := min(len(rest), t.segment)
			f.packet = append(f.packet[:0], template.Headers(rest[:n], uint8(t.ecn), 0, false)...)
			f.packet = append(f.packet, rest[:n]...)
			info := gopacket.CaptureInfo{Timestamp: t.time, CaptureLength: len(f.packet), Length: len(f.packet), InterfaceIndex: id}
			f.check(f.ng.WritePacket(info, f.packet))
			rest = rest[n:]
		}
		data = data[t.len:]
	}
	if f.ng == nil { // a capture of nothing is still a valid file
		f.iface(&source{"none"})
	}
	if dropped > f.dropped {
		f.dropped = dropped
		stats := pcapgo.NgInterfaceStatistics{LastUpdate: time.Now(), PacketsReceived: pcapgo.NgNoValue64, PacketsDropped: dropped}
		f.check(f.ng.WriteInterfaceStats(0, stats))
	}
	f.check(f.ng.Flush())
	return f.err
}

// iface returns a link's number in the file, and describes the link if it is new.
func (f *fileWriter) iface(s *source) int {
	if id, ok := f.ifaces[s]; ok {
		return id
	}
	// Raw IP would be truer, but libpcap 1.10 stops at a second interface of that type.
	desc := pcapgo.NgInterface{Name: s.name, LinkType: layers.LinkTypeEthernet, TimestampResolution: 9}
	var err error
	if f.ng == nil { // This cannot fail, since it writes only to the empty buffer.
		f.ng, err = pcapgo.NewNgWriterInterface(f.out, desc, pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "udpfab"}})
		f.ifaces[s] = 0
	} else {
		f.ifaces[s], err = f.ng.AddInterface(desc)
	}
	f.check(err)
	return f.ifaces[s]
}
