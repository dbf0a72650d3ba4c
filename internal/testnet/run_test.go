package testnet_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/udpfab/udpfab/internal/testnet"
)

func TestRunCleansUpAfterFailures(t *testing.T) {
	var order []int
	err := testnet.Run(func(t testnet.TB) {
		t.Cleanup(func() { order = append(order, 1) })
		t.Cleanup(func() { t.Fatalf("cleanup %d", 2) })
		t.Cleanup(func() { order = append(order, 3) })
		t.Skipf("no %s", "root")
		order = append(order, 4)
	})
	skip, _ := errors.AsType[testnet.Skipped](err)
	if skip != "no root" || fmt.Sprint(err) != "no root\ncleanup 2" || !slices.Equal(order, []int{3, 1}) {
		t.Errorf("got %q, after the steps %v", err, order)
	}
}
