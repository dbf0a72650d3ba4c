package congestion

import (
	"cmp"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// epochPackets is the least number of packets in an epoch. With fewer, chance
// alone would often turn a loss of 5% into heavyLoss. Case: 100us/loss-5%.
const epochPackets = 128

// A deliveryMeter measures what a short path delivers and loses, an epoch at a
// time. An epoch is a whole number of rounds.
type deliveryMeter struct {
	start            clock.Instant // zero in the first epoch, whose start is unknown
	delivered        unit.Bytes
	arrivals, losses int64 // packets
	spoiled          bool  // an outage or a pause in sending fell in this epoch

	rate    float64 // bytes a second in the last valid epoch
	typical float64 // the same, averaged over about typicalEpochs
}

const typicalEpochs = 16

// An epoch is what a deliveryMeter found.
type epoch struct {
	rate float64 // bytes delivered a second
	loss float64 // the part of the packets that was lost
}

func (m *deliveryMeter) onAck(bytes unit.Bytes, mtu int) {
	m.delivered += bytes
	m.arrivals += (int64(bytes) + int64(mtu) - 1) / int64(mtu)
}

func (m *deliveryMeter) onLoss()       { m.losses++ }
func (m *deliveryMeter) onLatePacket() { m.losses = max(0, m.losses-1) }

func (m *deliveryMeter) hasEnoughPackets() bool { return m.arrivals+m.losses >= epochPackets }

// lossExceeds reports whether the epoch so far has lost more than the given
// part, even if all that it still lacks were to arrive.
func (m *deliveryMeter) lossExceeds(part float64) bool {
	return float64(m.losses) > part*float64(max(epochPackets, m.arrivals+m.losses))
}

// endEpoch returns the epoch so far, if it can be trusted, and starts the next.
// The rate of small packets says nothing of what the path could carry.
func (m *deliveryMeter) endEpoch(now clock.Instant, mtu int) (e epoch, valid bool) {
	valid = m.start != 0 && !m.spoiled && now > m.start && int64(m.delivered) >= m.arrivals*int64(mtu)/2
	if valid {
		m.rate = float64(m.delivered) / now.Sub(m.start).Seconds()
		m.typical = cmp.Or(m.typical, m.rate)
		m.typical += (m.rate - m.typical) / typicalEpochs
		e = epoch{rate: m.rate, loss: float64(m.losses) / float64(m.arrivals+m.losses)}
	}
	*m = deliveryMeter{start: now, rate: m.rate, typical: m.typical}
	return e, valid
}
