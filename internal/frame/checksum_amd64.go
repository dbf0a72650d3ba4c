//go:build !purego

package frame

import "golang.org/x/sys/cpu"

// vectorFrom is the length from which AVX2 repays the cost of adding up its lanes.
const vectorFrom = 256

func sumBlocks(b []byte) uint64 {
	if len(b) >= vectorFrom && cpu.X86.HasAVX2 {
		return sumBlocksAVX2(b)
	}
	return sumBlocksScalar(b)
}

// sumBlocksAVX2 returns the sum of the 32-bit words of one or more whole blocks.
//
//go:noescape
func sumBlocksAVX2(b []byte) uint64
