//go:build !amd64 || purego

package frame

func sumBlocks(b []byte) uint64 { return sumBlocksScalar(b) }
