package wire

// A Detour is a frame about the route of a path.
type Detour struct {
	Kind DetourKind
	Path uint8
}

// A DetourKind is what a Detour says.
type DetourKind uint8

// The kinds. A packet with Check or Move may come from any port of the responder.
const (
	DetourSpare  DetourKind = iota // the initiator's Response comes from a spare port, which is not its name
	DetourCheck                    // the responder gets no acks on the path
	DetourMove                     // the responder finds the path congested
	DetourWant                     // the responder has use for the paths up to this one
	DetourClosed                   // the initiator has closed the path
)

var detourNames = [...]string{"spare", "check", "move", "want", "closed"}

func (k DetourKind) String() string { return name(detourNames[:], k) }

const detourKindShift = 3

// Append appends the frame.
func (d Detour) Append(b []byte) []byte {
	return append(b, frameDetour, byte(d.Kind)<<detourKindShift|d.Path)
}

func (d *Detour) parse(r *reader) {
	bits := r.u8()
	d.Kind, d.Path = DetourKind(bits>>detourKindShift), bits%MaxPaths
	if d.Kind > DetourClosed {
		r.fail(ErrMalformed)
	}
}

// A Claim ends a Hello that comes from a spare port. It asks that the initiator be
// known by another port of the same address.
type Claim struct {
	Port   uint16 // zero: there is no claim
	Draw   uint8  // if not zero, the cookie should come from a spare port of the responder
	Cookie [CookieLen]byte
}

const claimLen = 2 + 1 + CookieLen

func (c *Claim) append(b []byte) []byte {
	if c.Port == 0 {
		return b
	}
	return append(append(le.AppendUint16(b, c.Port), c.Draw), c.Cookie[:]...)
}

// parse takes what follows a Hello's message. Padding reads as no claim.
func (c *Claim) parse(b []byte) {
	*c = Claim{}
	if len(b) >= claimLen && le.Uint16(b) != 0 {
		*c = Claim{Port: le.Uint16(b), Draw: b[2], Cookie: [CookieLen]byte(b[3:])}
	}
}

// A RetryKind is the number in the header of a Retry.
type RetryKind uint64

// The kinds.
const (
	RetryForSource     RetryKind = 1 + iota // with the cookie for the Hello's source; version 1 also had 0 for this
	RetryForClaim                           // sent to the port claimed, with the cookie for that
	RetryClaimUnproved                      // tells the Hello's source that the other has been sent
)
