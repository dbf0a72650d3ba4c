package diag

import (
	"errors"
	"testing"
	"time"
)

func TestOnlyASilentServerIsAnOutage(t *testing.T) {
	for _, c := range []struct {
		text   string
		outage time.Duration
		want   bool
	}{
		{"no answer", time.Second, true},
		{"no answer", 0, true},
		{"access denied", 0, false},
		{"it answers pings, but has taken none of the data", 0, false},
		{"it answers pings, but has taken none of the data", time.Second, false},
	} {
		limit, _ := limitOfFailure(errors.New(c.text), c.outage, 3*time.Second)
		if (limit == LimitOutage) != c.want {
			t.Errorf("%+v gave %q", c, limit)
		}
	}
}
