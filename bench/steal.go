package main

import (
	"fmt"
	"os"
)

// stolen is the share of the cores' time that a hypervisor gave to other guests.
const stolen = "stolen_percent"

// maxStolen is the most that a run may lose and still count as undisturbed.
const maxStolen = 3

// undisturbed calls run again, at most retries times, while too much is stolen
// from it. It returns the run that lost least, whatever its figures.
func undisturbed(retries int, run func() (metrics, error)) (best metrics, err error) {
	for range 1 + retries {
		m, err := run()
		if err != nil {
			return nil, err
		}
		if best == nil || m[stolen] < best[stolen] {
			best = m
		}
		if best[stolen] <= maxStolen {
			break
		}
	}
	return best, nil
}

// coreTime is the time of all cores since boot, in clock ticks.
type coreTime struct{ total, stolen uint64 }

func readCoreTime() coreTime {
	stat, _ := os.ReadFile("/proc/stat") // without it nothing counts as stolen
	return parseCoreTime(string(stat))
}

// parseCoreTime reads the first line of /proc/stat. Steal is its eighth figure,
// and the later ones are parts of the earlier.
func parseCoreTime(stat string) coreTime {
	var user, nice, system, idle, iowait, irq, softirq, steal uint64
	if _, err := fmt.Sscanf(stat, "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal); err != nil {
		return coreTime{}
	}
	return coreTime{total: user + nice + system + idle + iowait + irq + softirq + steal, stolen: steal}
}

// stolenSince returns the percentage stolen between start and t.
func (t coreTime) stolenSince(start coreTime) float64 {
	if t.total <= start.total || t.stolen < start.stolen {
		return 0
	}
	return 100 * float64(t.stolen-start.stolen) / float64(t.total-start.total)
}
