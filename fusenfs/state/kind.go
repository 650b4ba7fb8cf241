package state

// Kind says what a record holds. A number is never given a new meaning: a changed
// layout takes a new one.
type Kind uint16

// Each package that keeps state numbers its kinds upwards from its own base.
const (
	FilesystemKinds Kind = 0x100
	DeviceKinds     Kind = 0x200
	OwnersKinds     Kind = 0x300
	NFS4Kinds       Kind = 0x400
	NFS3Kinds       Kind = 0x500
	ConnectKinds    Kind = 0x600
	MountKinds      Kind = 0x700
)
