package cq

import (
	"context"

	"github.com/udpfab/udpfab/internal/progress"
)

// A Counter counts the operations that succeeded and those that failed. The
// zero value is ready. It is safe for concurrent use, may be shared by
// endpoints, and must not be copied.
type Counter progress.Counter

func (c *Counter) impl() *progress.Counter { return (*progress.Counter)(c) }

// Value polls the counter's endpoints and returns the number of successes.
func (c *Counter) Value() uint64 {
	c.impl().Poll()
	return c.impl().Value()
}

// Errors returns the number of failures.
func (c *Counter) Errors() uint64 { return c.impl().Report() }

// Add counts n successes of the caller's own, which may start triggered operations.
func (c *Counter) Add(n uint64) { c.impl().Add(n) }

// Wait blocks until there have been threshold successes. Short of that, it
// returns an operation's error if one fails meanwhile, or has failed since
// Wait last returned an error.
func (c *Counter) Wait(ctx context.Context, threshold uint64) error {
	return c.impl().Wait(ctx, threshold)
}
