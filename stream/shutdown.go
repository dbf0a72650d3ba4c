package stream

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
)

// Shutdown closes the listener and every connection, waits until the peers'
// transports hold all that was written, and closes the transport. It does not
// wait for their programs to read it.
//
// It returns an error if a peer fails meanwhile, with bytes for it that may not have
// arrived. If ctx ends first, it closes at once and returns ctx's error.
func (t *Transport) Shutdown(ctx context.Context) error {
	t.drain.forgetLoss()
	t.refuseNew()
	for _, k := range t.allTrunks() {
		k.closeConns()
	}
	err := t.awaitDrained(ctx)
	err = cmp.Or(err, t.endpoint.Shutdown(ctx))
	<-t.done
	return cmp.Or(err, t.drain.loss())
}

func (k *trunk) closeConns() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.closing = true
	for _, c := range k.conns {
		c.close(frameClose)
	}
	k.flush()
}

// awaitDrained waits until no connection is open and all that was sent has arrived.
func (t *Transport) awaitDrained(ctx context.Context) error {
	for {
		changed := t.drain.changes()
		if t.drained() {
			return nil
		}
		select {
		case <-changed:
		case <-t.done:
			return net.ErrClosed
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (t *Transport) drained() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, k := range t.trunks {
		k.mu.Lock()
		drained := k.drained()
		k.mu.Unlock()
		if !drained {
			return false
		}
	}
	return true
}

// A drain is how trunks report to those who wait for a transport to finish.
type drain struct {
	mu      sync.Mutex
	changed chan struct{} // nil while nobody waits
	lost    error
}

// changes returns a channel that is closed at the next notify.
func (d *drain) changes() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.changed == nil {
		d.changed = make(chan struct{})
	}
	return d.changed
}

func (d *drain) notify() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.changed != nil {
		close(d.changed)
		d.changed = nil
	}
}

// noteLoss records that bytes which a program wrote to k may not have arrived.
func (d *drain) noteLoss(k *trunk, cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.lost == nil {
		d.lost = fmt.Errorf("stream: shutdown: bytes written to %v may not have arrived: %w", k.remoteAddr, cause)
	}
}

func (d *drain) forgetLoss() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lost = nil
}

func (d *drain) loss() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.lost
}
