package wire

import (
	"bytes"
	"io"
	"reflect"
	"strings"
	"testing"

	v4 "github.com/buildbarn/go-xdr/pkg/protocols/nfsv4"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// example is an operation, and the same values in the types of an independent codec.
type example struct {
	op           Op
	status       Status
	args, result io.WriterTo // the result is nil if it is a bare status
}

func with[T Op](op T, fill func(T)) T {
	fill(op)
	return op
}

func encoded(values ...io.WriterTo) []byte {
	var b bytes.Buffer
	for _, v := range values {
		if _, err := v.WriteTo(&b); err != nil {
			panic(err)
		}
	}
	return b.Bytes()
}

func (m *Message) joined() []byte { return bytes.Join(m.Buffers(), nil) }

func examples() []example {
	var (
		verifier          = nfs.Verifier{1, 2, 3, 4, 5, 6, 7, 8}
		session           = SessionID{9, 15: 10}
		a, theirA         = StateID{11, [12]byte{12}}, v4.Stateid4{Seqid: 11, Other: [12]byte{12}}
		b, theirB         = StateID{13, [12]byte{14}}, v4.Stateid4{Seqid: 13, Other: [12]byte{14}}
		owner, theirOwner = Owner{15, "owner"}, v4.StateOwner4{Clientid: 15, Owner: []byte("owner")}
		info, theirInfo   = ChangeInfo{true, 16, 17}, v4.ChangeInfo4{Atomic: true, Before: 16, After: 17}
		mask, theirMask   = BitmapOf(AttrSize, AttrMode), []uint32{1 << v4.FATTR4_SIZE, 1 << (v4.FATTR4_MODE - 32)}
		attrs             = Attrs{Mask: mask, Size: 18, Mode: 19}
		theirAttrs        = v4.Fattr4{Attrmask: theirMask, AttrVals: []byte{7: 18, 11: 19}}
		span              = Range{20, 21}
		denied            = Denied{Range{22, 23}, ReadLock, owner}
		theirDenied       = v4.Lock4denied{Offset: 22, Length: 23, Locktype: v4.READ_LT, Owner: theirOwner}
		channel           = Channel{24, 25, 26, 27, 28, 29}
		theirChannel      = v4.ChannelAttrs4{
			CaHeaderpadsize: 24, CaMaxrequestsize: 25, CaMaxresponsesize: 26, CaMaxresponsesizeCached: 27, CaMaxoperations: 28, CaMaxrequests: 29,
		}
	)
	return []example{
		{
			with(&ExchangeID{Verifier: verifier, Owner: "id", Flags: ExchangeUseNonPNFS}, func(o *ExchangeID) {
				o.Res.ClientID, o.Res.Sequence, o.Res.Flags, o.Res.OwnerMinorID, o.Res.OwnerMajorID, o.Res.Scope = 1, 2, ExchangeConfirmed, 4, "major", "scope"
			}), OK,
			&v4.ExchangeId4args{
				EiaClientowner: v4.ClientOwner4{CoVerifier: verifier, CoOwnerid: []byte("id")},
				EiaFlags:       v4.EXCHGID4_FLAG_USE_NON_PNFS, EiaStateProtect: &v4.StateProtect4A_SP4_NONE{},
			},
			&v4.ExchangeId4resok{
				EirClientid: 1, EirSequenceid: 2, EirFlags: v4.EXCHGID4_FLAG_CONFIRMED_R, EirStateProtect: &v4.StateProtect4R_SP4_NONE{},
				EirServerOwner: v4.ServerOwner4{SoMinorId: 4, SoMajorId: []byte("major")}, EirServerScope: []byte("scope"),
			},
		},
		{
			with(&CreateSession{ClientID: 1, Sequence: 2, Flags: 3, Fore: channel, CallbackProgram: 4}, func(o *CreateSession) {
				o.Res.Session, o.Res.Sequence, o.Res.Flags, o.Res.Back = session, 5, 6, channel
			}), OK,
			&v4.CreateSession4args{
				CsaClientid: 1, CsaSequence: 2, CsaFlags: 3, CsaForeChanAttrs: theirChannel, CsaCbProgram: 4,
				CsaSecParms: []v4.CallbackSecParms4{&v4.CallbackSecParms4_AUTH_NONE{}},
			},
			&v4.CreateSession4resok{CsrSessionid: session, CsrSequence: 5, CsrFlags: 6, CsrBackChanAttrs: theirChannel},
		},
		{
			with(&Sequence{Session: session, Sequence: 1, Slot: 2, HighestSlot: 3, CacheThis: true}, func(o *Sequence) {
				o.Res.Session, o.Res.Sequence, o.Res.Slot, o.Res.HighestSlot, o.Res.TargetHighestSlot = session, 4, 5, 6, 7
				o.Res.Flags = StatusAdminStateRevoked | StatusRestartReclaimNeeded
			}), OK,
			&v4.Sequence4args{SaSessionid: session, SaSequenceid: 1, SaSlotid: 2, SaHighestSlotid: 3, SaCachethis: true},
			&v4.Sequence4resok{
				SrSessionid: session, SrSequenceid: 4, SrSlotid: 5, SrHighestSlotid: 6, SrTargetHighestSlotid: 7,
				SrStatusFlags: v4.SEQ4_STATUS_ADMIN_STATE_REVOKED | v4.SEQ4_STATUS_RESTART_RECLAIM_NEEDED,
			},
		},
		{&PutFH{Handle: "abc"}, OK, &v4.Putfh4args{Object: []byte("abc")}, nil},
		{&Lookup{Name: "name"}, nfs.ErrNoEnt, &v4.Lookup4args{Objname: "name"}, nil},
		{&GetAttr{Request: mask, Res: attrs}, OK, &v4.Getattr4args{AttrRequest: theirMask}, &theirAttrs},
		{
			&SetAttr{StateID: a, Attrs: attrs, Res: mask}, nfs.ErrPerm,
			&v4.Setattr4args{Stateid: theirA, ObjAttributes: theirAttrs}, &v4.Getattr4args{AttrRequest: theirMask},
		},
		{
			with(&Create{Type: nfs.Symlink, Target: "to", Name: "name", Attrs: attrs}, func(o *Create) { o.Res.Change, o.Res.AttrSet = info, mask }), OK,
			&v4.Create4args{Objtype: &v4.Createtype4_NF4LNK{Linkdata: []byte("to")}, Objname: "name", Createattrs: theirAttrs},
			&v4.Create4resok{Cinfo: theirInfo, Attrset: theirMask},
		},
		{&Link{Name: "name", Res: info}, OK, &v4.Link4args{Newname: "name"}, &theirInfo},
		{&Remove{Name: "name", Res: info}, OK, &v4.Remove4args{Target: "name"}, &theirInfo},
		{
			with(&Rename{From: "old", To: "new"}, func(o *Rename) { o.Res.From = info }), OK,
			&v4.Rename4args{Oldname: "old", Newname: "new"}, &v4.Rename4resok{SourceCinfo: theirInfo},
		},
		{
			with(&ReadDir{Cookie: 1, Verifier: verifier, DirCount: 2, MaxCount: 3, Request: mask}, func(o *ReadDir) {
				o.Res.Entries, o.Res.EOF = DirList{}.Append(&DirEntry{4, "a", attrs}).Append(&DirEntry{5, "bc", attrs}), true
			}), OK,
			&v4.Readdir4args{Cookie: 1, Cookieverf: verifier, Dircount: 2, Maxcount: 3, AttrRequest: theirMask},
			&v4.Readdir4resok{Reply: v4.Dirlist4{Eof: true, Entries: &v4.Entry4{
				Cookie: 4, Name: "a", Attrs: theirAttrs, Nextentry: &v4.Entry4{Cookie: 5, Name: "bc", Attrs: theirAttrs},
			}}},
		},
		{
			with(&Open{Access: ShareBoth | WantNoDelegation, Deny: ShareRead, Owner: owner, Create: true, Mode: Exclusive41, Attrs: attrs, Verifier: verifier, Name: "name"},
				func(o *Open) {
					o.Res.StateID, o.Res.Change, o.Res.Flags, o.Res.AttrSet = a, info, OpenLocktypePOSIX, mask
				}), OK,
			&v4.Open4args{
				ShareAccess: v4.OPEN4_SHARE_ACCESS_BOTH | v4.OPEN4_SHARE_ACCESS_WANT_NO_DELEG, ShareDeny: v4.OPEN4_SHARE_DENY_READ, Owner: theirOwner,
				Openhow: &v4.Openflag4_OPEN4_CREATE{How: &v4.Createhow4_EXCLUSIVE4_1{ChCreateboth: v4.Creatverfattr{CvaVerf: verifier, CvaAttrs: theirAttrs}}},
				Claim:   &v4.OpenClaim4_CLAIM_NULL{File: "name"},
			},
			&v4.Open4resok{
				Stateid: theirA, Cinfo: theirInfo, Rflags: v4.OPEN4_RESULT_LOCKTYPE_POSIX, Attrset: theirMask, Delegation: &v4.OpenDelegation4_OPEN_DELEGATE_NONE{},
			},
		},
		{
			&Open{Claim: ClaimPrevious}, ErrNoGrace,
			&v4.Open4args{Openhow: &v4.Openflag4_default{Opentype: v4.OPEN4_NOCREATE}, Claim: &v4.OpenClaim4_CLAIM_PREVIOUS{}}, nil,
		},
		{&OpenDowngrade{a, 1, 2, b}, OK, &v4.OpenDowngrade4args{OpenStateid: theirA, ShareAccess: 1, ShareDeny: 2}, &theirB},
		{&Close{a, b}, OK, &v4.Close4args{OpenStateid: theirA}, &theirB},
		{
			&Lock{Type: WriteLock, Reclaim: true, Range: span, NewOwner: true, StateID: a, Owner: owner, Res: b}, OK,
			&v4.Lock4args{Locktype: v4.WRITE_LT, Reclaim: true, Offset: 20, Length: 21, Locker: &v4.Locker4_TRUE{
				OpenOwner: v4.OpenToLockOwner4{OpenStateid: theirA, LockOwner: theirOwner},
			}},
			&theirB,
		},
		{
			&Lock{Type: WriteLockWait, StateID: a, Denied: denied}, nfs.ErrDenied,
			&v4.Lock4args{Locktype: v4.WRITEW_LT, Locker: &v4.Locker4_FALSE{LockOwner: v4.ExistLockOwner4{LockStateid: theirA}}}, &theirDenied,
		},
		{
			&LockT{Type: ReadLock, Range: span, Owner: owner, Denied: denied}, nfs.ErrDenied,
			&v4.Lockt4args{Locktype: v4.READ_LT, Offset: 20, Length: 21, Owner: theirOwner}, &theirDenied,
		},
		{&LockU{WriteLock, a, span, b}, OK, &v4.Locku4args{Locktype: v4.WRITE_LT, LockStateid: theirA, Offset: 20, Length: 21}, &theirB},
		{
			&TestStateID{[]StateID{a, b}, []Status{OK, ErrExpired}}, OK,
			&v4.TestStateid4args{TsStateids: []v4.Stateid4{theirA, theirB}}, &v4.TestStateid4resok{TsrStatusCodes: []v4.Nfsstat4{0, v4.NFS4ERR_EXPIRED}},
		},
		{
			with(&Read{StateID: a, Offset: 1, Count: 2}, func(o *Read) { o.Res.EOF, o.Res.Data = true, []byte("hello") }), OK,
			&v4.Read4args{Stateid: theirA, Offset: 1, Count: 2}, &v4.Read4resok{Eof: true, Data: []byte("hello")},
		},
		{
			with(&Write{StateID: a, Offset: 1, Stable: FileSync, Data: []byte("hello")}, func(o *Write) { o.Res.Count, o.Res.Committed, o.Res.Verifier = 5, DataSync, verifier }), OK,
			&v4.Write4args{Stateid: theirA, Offset: 1, Stable: v4.FILE_SYNC4, Data: []byte("hello")},
			&v4.Write4resok{Count: 5, Committed: v4.DATA_SYNC4, Writeverf: verifier},
		},
		{&Commit{1, 2, verifier}, OK, &v4.Commit4args{Offset: 1, Count: 2}, &v4.Commit4resok{Writeverf: verifier}},
		{
			with(&Seek{StateID: a, Offset: 1, What: ContentHole}, func(o *Seek) { o.Res.EOF, o.Res.Offset = true, 2 }), OK,
			&v4.Seek4args{SaStateid: theirA, SaOffset: 1, SaWhat: v4.NFS4_CONTENT_HOLE}, &v4.SeekRes4{SrEof: true, SrOffset: 2},
		},
		{&Allocate{StateID: a, Range: span}, OK, &v4.Allocate4args{AaStateid: theirA, AaOffset: 20, AaLength: 21}, nil},
		{
			with(&Copy{From: a, To: b, FromOffset: 1, ToOffset: 2, Count: 3, Synchronous: true}, func(o *Copy) {
				o.Res.Callback, o.Res.Count, o.Res.Committed, o.Res.Verifier, o.Res.Consecutive = []StateID{a}, 4, FileSync, verifier, true
			}), OK,
			&v4.Copy4args{CaSrcStateid: theirA, CaDstStateid: theirB, CaSrcOffset: 1, CaDstOffset: 2, CaCount: 3, CaSynchronous: true},
			&v4.Copy4resok{
				CrResponse:     v4.WriteResponse4{WrCallbackId: []v4.Stateid4{theirA}, WrCount: 4, WrCommitted: v4.FILE_SYNC4, WrWriteverf: verifier},
				CrRequirements: v4.CopyRequirements4{CrConsecutive: true},
			},
		},
	}
}

func TestOperationsAgreeWithAnotherCodec(t *testing.T) {
	for _, e := range examples() {
		t.Run(e.op.Code().String(), func(t *testing.T) {
			var call, reply Message
			call.Args(e.op)
			if got, want := call.joined()[4:], encoded(e.args); !bytes.Equal(got, want) {
				t.Fatalf("the arguments are\n%x, want\n%x", got, want)
			}
			reply.BeginReply("")
			reply.Result(e.op, e.status)
			reply.EndReply(e.status, 1)
			var want []byte
			if e.result != nil {
				want = encoded(e.result)
			}
			if got := reply.joined()[20:]; !bytes.Equal(got, want) {
				t.Fatalf("the result is\n%x, want\n%x", got, want)
			}

			decoded := DecodeArgs(xdr.NewDecoder(call.joined()))
			d := xdr.NewDecoder(reply.joined())
			if _, status := DecodeReply(d, decoded); d.Err() != nil || status != e.status || !reflect.DeepEqual(decoded, e.op) {
				t.Errorf("decoded %+v, %v, %v; want %+v", decoded, status, d.Err(), e.op)
			}
		})
	}
}

// The other codec has no extended attributes, which the tests against knfsd cover.
func TestEveryOperationIsReadByAnotherCodec(t *testing.T) {
	for code := range OpGetXattr {
		if !code.known() {
			continue
		}
		if name := strings.TrimPrefix(v4.NfsOpnum4_name[v4.NfsOpnum4(code)], "OP_"); name != code.String() || New(code).Code() != code {
			t.Errorf("%d is %v and %v, want %s", code, code, New(code).Code(), name)
		}
		var call, reply Message
		call.Args(New(code))
		if _, n, err := v4.ReadNfsArgop4(bytes.NewReader(call.joined())); err != nil || int(n) != call.Len() {
			t.Errorf("%v: %d of %d bytes of arguments were read: %v", code, n, call.Len(), err)
		}
		for _, status := range []Status{OK, nfs.ErrDenied, ErrOffloadNoReqs, nfs.ErrIO} {
			reply.Truncate(0)
			reply.Result(New(code), status)
			if _, n, err := v4.ReadNfsResop4(bytes.NewReader(reply.joined())); err != nil || int(n) != reply.Len() {
				t.Errorf("%v, %v: %d of %d bytes of the result were read: %v", code, status, n, reply.Len(), err)
			}
		}
	}
}

func TestTimesAndDevicesAgreeWithAnotherCodec(t *testing.T) {
	ours := &Verify{Attrs: Attrs{
		Mask: BitmapOf(AttrFSID, AttrRawDev, AttrTimeAccessSet, AttrTimeCreate, AttrTimeModifySet),
		FSID: nfs.FSID{Major: 1, Minor: 2}, RawDev: Device{3, 4}, TimeAccessSet: nfs.SetTime{Now: true},
		TimeCreate: nfs.Time{Sec: -5, Nsec: 6}, TimeModifySet: nfs.SetTime{Time: nfs.Time{Sec: 7, Nsec: 8}},
	}}
	theirs := &v4.Fattr4{
		Attrmask: []uint32{
			1 << v4.FATTR4_FSID,
			(1<<v4.FATTR4_RAWDEV | 1<<v4.FATTR4_TIME_ACCESS_SET | 1<<v4.FATTR4_TIME_CREATE | 1<<v4.FATTR4_TIME_MODIFY_SET) >> 32,
		},
		AttrVals: encoded(
			&v4.Fsid4{Major: 1, Minor: 2}, &v4.Specdata4{Specdata1: 3, Specdata2: 4}, &v4.Settime4_default{SetIt: v4.SET_TO_SERVER_TIME4},
			&v4.Nfstime4{Seconds: -5, Nseconds: 6}, &v4.Settime4_SET_TO_CLIENT_TIME4{Time: v4.Nfstime4{Seconds: 7, Nseconds: 8}},
		),
	}
	var m Message
	if m.Args(ours); !bytes.Equal(m.joined()[4:], encoded(theirs)) {
		t.Fatalf("the attributes are\n%x, want\n%x", m.joined()[4:], encoded(theirs))
	}
	if decoded := DecodeArgs(xdr.NewDecoder(m.joined())); !reflect.DeepEqual(decoded, ours) {
		t.Errorf("decoded %+v", decoded)
	}
}
