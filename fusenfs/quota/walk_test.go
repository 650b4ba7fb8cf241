package quota

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/test/lab"
)

func TestFirstSurveyIsNotHeldUp(t *testing.T) {
	for _, obstacle := range []string{"a dead mount's mark", "a full share"} {
		t.Run(obstacle, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, server, log := t.Context(), nfstest.NewServer(nfstest.Config{}), slog.New(slog.DiscardHandler)
				c := server.Dial(nfs.Config{ClientName: "node"})
				defer c.Detach()
				root, err := c.Root(ctx)
				lab.Check(t, err)
				_, err = metadir.EnsureFile(ctx, c, root.Handle, "from outside")
				lab.Check(t, err)
				table, err := owners.Open(ctx, owners.Config{Client: c, Root: c.Root, MaxAge: time.Minute, Log: log}, root)
				lab.Check(t, err)
				defer table.Close()
				if obstacle == "a full share" {
					time.AfterFunc(15*time.Second, server.Intercept(func(_ context.Context, call nfstest.Call, execute func() error) error {
						if call.Op == nfstest.OpWrite {
							return nfs.ErrNoSpc
						}
						return execute()
					}))
				} else {
					meta, err := metadir.Find(ctx, c, root.Handle)
					lab.Check(t, err)
					_, err = metadir.EnsureFile(ctx, c, meta.Handle, walkName)
					lab.Check(t, err)
				}
				defer Track(Config{Client: c, Root: c.Root, Owners: table, Log: log}).Close()
				if time.Sleep(45 * time.Second); table.NeedsSurvey() {
					t.Error("no walk has completed the owners by name")
				}
			})
		})
	}
}
