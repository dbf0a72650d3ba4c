package main

import (
	"fmt"
	"slices"
)

// sweepSizes has a size on each side of every threshold: the express path, a
// record that is gathered, and a message that is sent unasked.
var sweepSizes = []int{small, 1 << 10, 1<<10 + 1, 8 << 10, 8<<10 + 1, 32 << 10, 64 << 10, 64<<10 + 1, 256 << 10, large, large + 1, 4 << 20, 16 << 20}

// sweepCases show a cliff as a rate that falls from one size to the next.
func sweepCases() []benchCase {
	var fetches, streams, echoed []benchCase
	for _, size := range sweepSizes {
		fetches = append(fetches, benchCase{
			name: fmt.Sprint("sweep-fetch-", size), title: fmt.Sprintf("One caller fetches replies of %d B", size),
			metric: gbps, deployment: &deployment{}, contenders: job{Size: small, Reply: size}.requestsBy(),
		})
		echo := job{Pattern: echoes, Size: size, Flows: 1}
		echoed = append(echoed, benchCase{
			name: fmt.Sprint("sweep-echo-", size), title: fmt.Sprintf("One caller has %d B echoed", size),
			metric: opsPerSecond, deployment: &deployment{},
			contenders: []contender{echo.as("stream", "rxd-conns"), echo.as("rpc", "rxd-rpc"), echo.as("tcp", "tcp-conns")},
		})
		window := min(smallStream.Window, max(largeStream.Window, largeStream.Window*large/size))
		streams = append(streams, benchCase{
			name: fmt.Sprint("sweep-send-", size), title: fmt.Sprintf("Messages of %d B, one way", size),
			metric: gbps, contenders: job{Pattern: stream, Size: size, Window: window}.byEach("rxd", "tcp"),
		})
	}
	return group("sweep", slices.Concat(fetches, streams, echoed)...)
}
