package native

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
)

// One flow with no peer would keep the whole endpoint from vacating its port.
func TestFlowsLeaveOutAnUnprovedPath(t *testing.T) {
	s := openScript(t, time.Millisecond)
	s.packet(wire.Header{Path: 1, Session: s.conn.id}, wire.Pad(wire.AppendChallenge(make([]byte, 0, challengeLen), 1), challengeLen))
	if s.conn.paths.find(1) == nil {
		t.Fatal("the challenge has added no path")
	}
	for _, flow := range s.conn.Flows() {
		if !flow.Peer.IsValid() {
			t.Errorf("a flow is %+v", flow)
		}
	}
}
