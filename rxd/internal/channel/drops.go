package channel

// These reasons for Stats.Drop mean the same on every wire. docs/guarantees.md
// explains them, and those that only one wire has.
const (
	DropMalformed      = "malformed"
	DropForeign        = "foreign"
	DropOtherWire      = "other_wire"
	DropRefused        = "refused"
	DropUnknownSession = "unknown_session"
	DropDuplicate      = "duplicate"
	DropNoRoom         = "no_room"
	DropSendFailed     = "send_failed"
)
