//go:build race

package stream

// raceEnabled says that sync.Pool drops some of what it is given.
const raceEnabled = true
