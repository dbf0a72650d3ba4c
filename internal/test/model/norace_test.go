//go:build !race

package model

const quickSeeds = 600
