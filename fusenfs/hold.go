package fusenfs

import (
	"context"
	"log/slog"

	"fusenfs.io/csi/fusenfs/internal/fusedev"
	"fusenfs.io/csi/fusenfs/internal/holder"
)

// FSType is the type of this filesystem's mounts in the mount table.
const FSType = fusedev.FSType

// Hold runs a holder on a Unix socket until ctx ends. It keeps the descriptors of the
// mounts of every Host that names the socket, so that they outlive that Host's process.
func Hold(ctx context.Context, socket string, log *slog.Logger) error {
	return holder.Serve(ctx, socket, log)
}
