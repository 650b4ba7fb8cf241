package lab

import (
	"encoding/binary"
	"fmt"
	"strings"
)

// Call is an RPC call that a Proxy saw.
type Call struct {
	// Name is an NFSv3 procedure, such as "MKDIR", or the first operation of a COMPOUND
	// that does more than choose a file, read attributes or run the steps of an nfs.Piggyback,
	// such as "CREATE". A COMPOUND with
	// none is "GETATTR", or Renewal if it holds only SEQUENCE. Other programs give "NLM 2",
	// "MOUNT 1" or "PORTMAP 3".
	Name string
	// Message is the whole call. It is valid only during the callback.
	Message []byte
}

// Renewal names the call that only keeps a lease alive.
const Renewal = "SEQUENCE"

// Counts holds numbers of calls by Call.Name.
type Counts map[string]int

// Total leaves out lease renewals, which depend on time and not on work.
func (c Counts) Total() int {
	total := -c[Renewal]
	for _, n := range c {
		total += n
	}
	return total
}

var procedures3 = strings.Fields(`NULL GETATTR SETATTR LOOKUP ACCESS READLINK READ WRITE CREATE MKDIR
	SYMLINK MKNOD REMOVE RMDIR RENAME LINK READDIR READDIRPLUS FSSTAT FSINFO PATHCONF COMMIT`)

var operations4 = strings.Fields(`- - - ACCESS CLOSE COMMIT CREATE DELEGPURGE DELEGRETURN GETATTR
	GETFH LINK LOCK LOCKT LOCKU LOOKUP LOOKUPP NVERIFY OPEN OPENATTR OPEN_CONFIRM OPEN_DOWNGRADE PUTFH
	PUTPUBFH PUTROOTFH READ READDIR READLINK REMOVE RENAME RENEW RESTOREFH SAVEFH SECINFO SETATTR
	SETCLIENTID SETCLIENTID_CONFIRM VERIFY WRITE RELEASE_LOCKOWNER BACKCHANNEL_CTL BIND_CONN_TO_SESSION
	EXCHANGE_ID CREATE_SESSION DESTROY_SESSION FREE_STATEID GET_DIR_DELEGATION GETDEVICEINFO
	GETDEVICELIST LAYOUTCOMMIT LAYOUTGET LAYOUTRETURN SECINFO_NO_NAME SEQUENCE SET_SSV TEST_STATEID
	WANT_DELEGATION DESTROY_CLIENTID RECLAIM_COMPLETE ALLOCATE COPY COPY_NOTIFY DEALLOCATE IO_ADVISE
	LAYOUTERROR LAYOUTSTATS OFFLOAD_CANCEL OFFLOAD_STATUS READ_PLUS SEEK WRITE_SAME CLONE GETXATTR
	SETXATTR LISTXATTRS REMOVEXATTR`)

var programs = map[int]string{100000: "PORTMAP", 100005: "MOUNT", 100021: "NLM"}

// words reads XDR, and yields zeros past its end. The proxy does not use the product's
// codec, so that a mistake there cannot hide in the counts.
type words []byte

func (w *words) next() int {
	if len(*w) < 4 {
		return 0
	}
	defer w.skip(4)
	return int(binary.BigEndian.Uint32(*w))
}

func (w *words) skip(size int) { *w = (*w)[min(len(*w), (size+3)&^3):] }

func parseCall(message []byte) (Call, bool) {
	w := words(message)
	w.skip(4) // xid
	if isReply := w.next() != 0; isReply {
		return Call{}, false
	}
	w.skip(4) // RPC version
	program, version, procedure := w.next(), w.next(), w.next()
	for range 2 { // credential and verifier
		w.skip(4)
		w.skip(w.next())
	}
	call := Call{Message: message}
	switch {
	case programs[program] != "":
		call.Name = fmt.Sprint(programs[program], " ", procedure)
	case version == 4 && procedure == 1:
		call.Name = compoundName(w)
	default:
		call.Name = nameOf(procedures3, procedure)
	}
	return call, true
}

func compoundName(w words) string {
	w.skip(w.next()) // tag
	w.skip(4)        // minor version
	name := Renewal
	for range min(w.next(), len(w)) {
		switch operation := nameOf(operations4, w.next()); operation {
		case "SEQUENCE":
			w.skip(32)
			continue
		case "PUTFH":
			w.skip(w.next())
		case "GETATTR":
			w.skip(4 * w.next())
		case "VERIFY":
			w.skip(4 * w.next())
			w.skip(w.next())
		case "LOOKUP":
			if w.skip(w.next()); w.peek() != "VERIFY" {
				return operation
			}
		case "WRITE":
			w.skip(28) // stateid, offset and stability
			if w.skip(w.next()); w.peek() != "PUTFH" {
				return operation
			}
		case "PUTROOTFH", "SAVEFH", "RESTOREFH", "GETFH":
		default:
			return operation
		}
		name = "GETATTR"
	}
	return name
}

// peek names the next operation.
func (w *words) peek() string {
	rest := *w
	return nameOf(operations4, rest.next())
}

func nameOf(names []string, number int) string {
	if number < len(names) {
		return names[number]
	}
	return fmt.Sprint(number)
}
