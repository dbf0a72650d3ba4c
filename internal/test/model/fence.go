package model

import (
	"errors"
	"slices"
	"strings"

	"github.com/udpfab/udpfab/rxd"
)

// isFence reports whether o is an ordered write or atomic. Nothing ordered may take
// effect behind one that failed, and nothing else may fail for that reason.
func (o *op) isFence() bool {
	return o.Kind != rxd.OpSend && o.Kind != rxd.OpRecv && o.Kind != rxd.OpRead && o.Flags&rxd.Unordered == 0
}

func (o *op) failedBehindFence() bool {
	return o.notSent() && strings.Contains(o.err.Error(), "an earlier write or atomic")
}

func (o *op) mayBeRefused() bool {
	return o.forbidden || o.region != nil && o.region.final != nil || o.words != nil && o.words.owner.leaving
}

// mayFailBehindFence reports whether o was posted before the model had seen a fence fail.
func (w *world) mayFailBehindFence(o *op) bool {
	return o.Flags&rxd.Unordered == 0 && slices.ContainsFunc(w.ops, func(f *op) bool {
		if f == o || !f.isFence() || f.by != o.by || f.peer != o.peer || f.err == nil {
			return false
		}
		// The peer may refuse a fence long after it has been cancelled.
		unseen := f.ended > o.posted || f.canceled && f.mayBeRefused()
		return unseen && (f.posted < o.posted || f.threshold+o.threshold > 0)
	})
}

// isBehind reports whether o relies on f, a fence that has failed.
func (o *op) isBehind(f *op) bool {
	return o.Kind != rxd.OpRecv && o.by == f.by && o.Peer == f.Peer && o.keepsOrder() && f.keepsOrder() &&
		f.posted < o.posted && o.posted < f.ended
}

// checkFences runs once every endpoint has closed.
func (w *world) checkFences() {
	for i, f := range w.ops {
		if !f.isFence() || f.err == nil {
			continue
		}
		if f.overtaken != nil && f.overtaken.isBehind(f) && !f.node.nat {
			w.failf("guarantee 3: %v took effect, and %v before it had not landed", f.overtaken, f)
		}
		if !f.forbidden && !f.notSent() && !errors.Is(f.err, rxd.ErrAccess) {
			continue // It may have taken effect all the same.
		}
		for _, o := range w.ops[i+1:] {
			succeeded := o.err == nil && !o.untracked
			if o.isBehind(f) && (succeeded || o.taker != nil || o.claimer != nil || o.announced) {
				w.failf("guarantee 3: %v took effect behind %v, which failed with %v", o, f, f.err)
			}
		}
	}
}
