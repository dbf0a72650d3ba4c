//go:build race

package model

const quickSeeds = 120
