package iwarp

import (
	"fmt"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/ddp"
	"github.com/weft-rdma/weft/internal/wire/mpa"
	"github.com/weft-rdma/weft/internal/wire/rdmap"
)

// An ending is why nothing more is received.
type ending struct {
	link.Break

	// If the peer broke the protocol, it is told so.
	breach  bool
	cause   rdmap.Cause
	culprit rdmap.Culprit
}

func breach(cause rdmap.Cause, format string, args ...any) *ending {
	return &ending{breach: true, cause: cause, Break: link.Break{
		Status: provider.StatusRetryExceeded,
		Cause:  "the peer broke the iWARP protocol: " + fmt.Sprintf(format, args...),
	}}
}

// terminated is the ending for a Terminate from the peer.
func terminated(message []byte) *ending {
	cause, err := rdmap.ParseTerminate(message)
	if err != nil {
		return &ending{Break: link.Break{Status: provider.StatusRemoteOperation, Cause: "the peer terminated the connection, and gave no reason"}}
	}
	return &ending{Break: link.Break{Status: statusOf(cause), Cause: "the peer terminated the connection for " + cause.String()}}
}

func statusOf(cause rdmap.Cause) provider.Status {
	switch cause {
	case rdmap.NoBuffer:
		return provider.StatusRNRRetryExceeded
	case rdmap.RefusedInvalidate:
		return provider.StatusRemoteAccess
	case rdmap.TaggedBadVersion:
		return provider.StatusRemoteInvalidRequest
	}
	switch cause.Class() {
	case rdmap.RemoteProtection, rdmap.TaggedBuffer:
		return provider.StatusRemoteAccess
	case rdmap.RemoteOperation, rdmap.UntaggedBuffer:
		return provider.StatusRemoteInvalidRequest
	}
	return provider.StatusRemoteOperation
}

// faultCauses gives each fault's cause in an untagged and in a tagged segment.
// DDP checks the key of a tagged one, and RDMAP any other.
var faultCauses = map[link.Fault][2]rdmap.Cause{
	link.NoReceive:        {rdmap.NoBuffer, rdmap.NoBuffer},
	link.TooManyReads:     {rdmap.NoBuffer, rdmap.NoBuffer},
	link.TooLong:          {rdmap.TooLong, rdmap.TooLong},
	link.UnknownKey:       {rdmap.InvalidSTag, rdmap.TaggedInvalidSTag},
	link.OutOfBounds:      {rdmap.OutOfBounds, rdmap.TaggedOutOfBounds},
	link.WrongDomain:      {rdmap.ForeignSTag, rdmap.TaggedForeignSTag},
	link.Forbidden:        {rdmap.AccessRights, rdmap.AccessRights},
	link.CannotInvalidate: {rdmap.CannotInvalidate, rdmap.CannotInvalidate},
	link.Misaligned:       {rdmap.StreamCatastrophe, rdmap.StreamCatastrophe},
	link.Malformed:        {rdmap.Unspecified, rdmap.Unspecified},
	link.OutOfSequence:    {rdmap.Unspecified, rdmap.Unspecified},
}

func causeOf(fault link.Fault, tagged bool) rdmap.Cause {
	causes, ok := faultCauses[fault]
	switch {
	case !ok:
		return rdmap.LocalCatastrophe
	case tagged:
		return causes[1]
	}
	return causes[0]
}

func appendTerminate(b []byte, cause rdmap.Cause, culprit *rdmap.Culprit) []byte {
	h := ddp.Header{Last: true, ULP: uint8(rdmap.OpTerminate.Control()), QN: rdmap.TerminateQueue, MSN: 1}
	return mpa.Seal(rdmap.AppendTerminate(h.Append(mpa.Open(b)), cause, culprit), len(b))
}
