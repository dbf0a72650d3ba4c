//go:build race && !windows

package layers

const raceDetector = true
