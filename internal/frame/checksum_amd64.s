//go:build !purego

#include "textflag.h"

// func sumBlocksAVX2(b []byte) uint64
//
// Y0 and Y1 add up whole 64-bit lanes, and may wrap. Y2 and Y3 add up the upper
// halves alone. The sum of the lower halves is the difference, so the loop needs
// no instruction to mask them out.
TEXT ·sumBlocksAVX2(SB), NOSPLIT, $0-32
	MOVQ  b_base+0(FP), SI
	MOVQ  b_len+8(FP), CX
	VPXOR Y0, Y0, Y0
	VPXOR Y1, Y1, Y1
	VPXOR Y2, Y2, Y2
	VPXOR Y3, Y3, Y3

block:
	VMOVDQU (SI), Y4
	VMOVDQU 32(SI), Y5
	VPADDQ  Y4, Y0, Y0
	VPADDQ  Y5, Y1, Y1
	VPSRLQ  $32, Y4, Y4
	VPSRLQ  $32, Y5, Y5
	VPADDQ  Y4, Y2, Y2
	VPADDQ  Y5, Y3, Y3
	ADDQ    $64, SI
	SUBQ    $64, CX
	JA      block

	// Y0 = whole - upper<<32 + upper.
	VPADDQ Y1, Y0, Y0
	VPADDQ Y3, Y2, Y2
	VPSLLQ $32, Y2, Y3
	VPSUBQ Y3, Y0, Y0
	VPADDQ Y2, Y0, Y0

	// Add the four lanes together.
	VEXTRACTI128 $1, Y0, X1
	VPADDQ       X1, X0, X0
	VPSRLDQ      $8, X0, X1
	VPADDQ       X1, X0, X0
	VMOVQ        X0, AX
	VZEROUPPER
	MOVQ         AX, ret+24(FP)
	RET
