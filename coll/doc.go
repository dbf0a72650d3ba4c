// Package coll has collective operations for a job of many processes, over rxd.
//
// Each process is a rank. It calls [Join], which returns the [Group] of all
// ranks. Every rank of a group must then make the same calls on it, in the same
// order. A group takes one call at a time; [Group.Split] makes groups that work
// side by side.
//
// Results are the same, bit for bit, on every rank and from run to run. No call
// succeeds on any rank before all have made it with the same arguments.
//
// When a rank dies, gives up or disagrees, the group is broken: every rank's call
// ends with a [*RankError], and so do its later ones. The slices that a failed
// call writes to hold no useful values. [Group.Shrink] makes a new group of the
// survivors. docs/coll.md has the details and the limits.
package coll
