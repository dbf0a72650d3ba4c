//go:build !race && !windows

package layers

const raceDetector = false
