package rxd_test

import (
	"context"
	"errors"
	"testing"

	"github.com/udpfab/udpfab/rxd"
)

// A caller that has sent a request and then fails to receive must not be told
// that it may retry.
func TestEndedContextMarksOnlyWhatWouldHaveBeenSent(t *testing.T) {
	a, b := newSimNet(t).pair()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for kind := rxd.OpSend; kind <= rxd.OpCompare; kind++ {
		_, err := a.Do(ctx, rxd.Op{Kind: kind, Peer: a.handle(b)})
		if want := kind != rxd.OpRecv; !errors.Is(err, context.Canceled) || errors.Is(err, rxd.ErrNotSent) != want {
			t.Errorf("%v failed with %q; want the context's error, and ErrNotSent: %v", kind, err, want)
		}
	}
}
