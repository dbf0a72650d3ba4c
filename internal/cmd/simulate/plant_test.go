package main

import (
	"slices"
	"testing"
)

// Hunting the bugs takes a build for each, so the tests only keep them from going stale.
func TestEveryBugFitsTheSource(t *testing.T) {
	for _, b := range slices.Concat(bugs, layerBugs) {
		if _, _, err := b.apply("../../.."); err != nil {
			t.Error(err)
		}
	}
}
