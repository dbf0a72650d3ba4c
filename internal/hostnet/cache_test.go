package hostnet

import (
	"testing"
	"time"
)

func TestCacheForgetsAllAnswersTogether(t *testing.T) {
	var c Cache[int, string]
	c.Put(1, "one", time.Hour)
	c.Put(2, "two", time.Hour)
	c.Put(3, "three", time.Hour)
	c.Forget(3)
	if got, ok := c.Get(1); !ok || got != "one" || c.Len() != 2 {
		t.Fatalf("it has %q, %t, among %d", got, ok, c.Len())
	}
	c.expires = 0
	if _, ok := c.Get(1); ok || c.Len() != 0 {
		t.Errorf("%d answers outlive their time", c.Len())
	}
	c.Put(2, "new", time.Hour)
	if _, ok := c.Get(1); ok || c.Len() != 1 {
		t.Errorf("a new answer has revived old ones: there are %d", c.Len())
	}
}

func TestCacheIsBounded(t *testing.T) {
	var c Cache[int, bool]
	for i := range maxAnswers + 1 {
		c.Put(i, true, time.Hour)
	}
	if _, ok := c.Get(maxAnswers); !ok || c.Len() > maxAnswers {
		t.Errorf("it has %d answers, and the last: %t", c.Len(), ok)
	}
}
