package nfs4

import (
	"bytes"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

func encodeCred(e *xdr.Encoder, cred auth.Cred) {
	e.Uint32(cred.UID)
	e.Uint32(cred.GID)
	e.Uint32(uint32(len(cred.Groups)))
	for _, group := range cred.Groups {
		e.Uint32(group)
	}
}

func decodeCred(d *xdr.Decoder) auth.Cred {
	cred := auth.Cred{UID: d.Uint32(), GID: d.Uint32()}
	for range d.Count(anyCount, 4) {
		cred.Groups = append(cred.Groups, d.Uint32())
	}
	return cred
}

func encodeLock(e *xdr.Encoder, lock nfs.Lock) {
	e.Uint64(lock.Owner)
	e.Uint64(lock.Start)
	e.Uint64(lock.End)
	e.Bool(lock.Exclusive)
}

func decodeLock(d *xdr.Decoder) nfs.Lock {
	return nfs.Lock{Owner: d.Uint64(), Start: d.Uint64(), End: d.Uint64(), Exclusive: d.Bool()}
}

func decodeStateID(d *xdr.Decoder) (stateID wire.StateID) {
	copy(stateID.Other[:], d.Fixed(len(stateID.Other)))
	return stateID
}

func encodeOps(ops []wire.Op) []byte {
	m := wire.NewMessage(make([]byte, 0, 256))
	for _, op := range ops {
		m.Args(op)
	}
	return bytes.Join(m.Buffers(), nil)
}

func decodeOps(data []byte) (ops []wire.Op, err error) {
	d := xdr.NewDecoder(data)
	for len(d.Rest()) > 0 {
		ops = append(ops, wire.DecodeArgs(d))
	}
	return ops, d.Err()
}
