package diag

import (
	"errors"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func TestOnlyASilentServerIsAnOutage(t *testing.T) {
	const timeout = 4 * time.Second
	for _, c := range []struct {
		err     error
		silence time.Duration
		want    bool
	}{
		{rxd.ErrUnreachable, timeout, true},
		{&udpx.ICMPError{Kind: udpx.PortClosed}, 0, true},
		{&udpx.ICMPError{Kind: udpx.TooBig}, 0, false},
		{rxd.ErrUnreachable, timeout / 4, false}, // It stalled, and still answers keep-alives.
		{errors.New("the server gave the test up: no answer"), 0, false},
	} {
		s := stream{Client: &Client{cfg: ClientConfig{Timeout: timeout}, flows: []*flow{{}}}}
		s.flows[0].outages.silence = c.silence
		if got := s.fellSilent(PeerError{c.err}); got != c.want {
			t.Errorf("%+v gave %v", c, got)
		}
	}
}
