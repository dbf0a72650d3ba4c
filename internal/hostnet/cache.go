package hostnet

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A Cache has what the kernel has lately answered. To forget an answer costs only a
// system call, so all are forgotten together, when the first has grown old. The zero
// value is empty.
type Cache[K comparable, V any] struct {
	answers map[K]V
	expires clock.Instant
}

const maxAnswers = 1 << 16

// Put remembers an answer for at most life, which is the same in every call.
func (c *Cache[K, V]) Put(question K, answer V, life time.Duration) {
	if c.answers == nil {
		c.answers = make(map[K]V)
	}
	if n := c.Len(); n == 0 || n == maxAnswers {
		clear(c.answers)
		c.expires = clock.Now().Add(life)
	}
	c.answers[question] = answer
}

// Get returns an answer, which is valid only if ok. It reads the clock only if it finds one.
func (c *Cache[K, V]) Get(question K) (answer V, ok bool) {
	answer, ok = c.answers[question]
	return answer, ok && clock.Now() < c.expires
}

// Forget drops an answer that has proved wrong.
func (c *Cache[K, V]) Forget(question K) { delete(c.answers, question) }

// Len returns how many answers are valid.
func (c *Cache[K, V]) Len() int {
	if clock.Now() >= c.expires {
		return 0
	}
	return len(c.answers)
}
