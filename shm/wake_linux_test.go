package shm_test

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/shm"
	"github.com/udpfab/udpfab/udpx"
)

// One goroutine of an endpoint may poll while another sleeps on an earlier Arm.
func TestFruitlessPollKeepsTheWakeUp(t *testing.T) {
	d, cfg := shm.Driver{Only: true}, linktest.On("127.0.0.1")
	a, b, sleeper := linktest.Open(t, d, cfg), linktest.Open(t, d, cfg), linktest.NewSleeper(t)
	toB := linktest.To(b)
	for name, meanwhile := range map[string]func(){
		"nothing": func() {},
		"a ring for a datagram already taken": func() {
			linktest.Queue(a, toB, []byte{1}, 1, udpx.Train{})
			linktest.Recv(t, b, 1)
			sleeper.Arm(b)
			linktest.Flush(t, a)
		},
	} {
		linktest.Send(t, a, toB, []byte{0})
		linktest.Recv(t, b, 1)
		linktest.Until(t, "the link to rest", func() bool {
			linktest.Poll(t, b)
			return !sleeper.Arm(b) && !sleeper.Park(time.Millisecond)
		})
		meanwhile()
		time.Sleep(time.Millisecond) // the link looks at its sockets only so often
		linktest.Poll(t, b)
		linktest.Send(t, a, toB, []byte{2})
		if !sleeper.Park(5 * time.Second) {
			t.Errorf("no wake-up after a poll that found %s", name)
		}
		linktest.Recv(t, b, 1)
	}
}
