package posix_test

import (
	"fmt"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestSQLiteLosesNoRow(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		lab.Require(t, "sqlite3")
		here, there := v.mount(), v.mountWith("lookupcache=positive")
		for journal, writers := range map[string][]*lab.Mount{"wal": {here, here}, "delete": {here, there}} {
			const rows = 40
			here.Sh(t, `sqlite3 "$1.db" "PRAGMA journal_mode = $1; CREATE TABLE t (n INTEGER, filler BLOB)"`, journal)
			var running []*lab.Pending
			for _, m := range writers {
				running = append(running, lab.Go(func() error {
					// Each row counts those before it, so a stale read shows as a repeated number.
					_, err := m.Try(`for _ in $(seq "$2"); do
						echo 'BEGIN IMMEDIATE; INSERT INTO t SELECT count(*), randomblob(900) FROM t; COMMIT;'
						echo '.shell sleep 0.005'
					done | sqlite3 -bail -cmd '.timeout 80000' "$1.db"`, journal, fmt.Sprint(rows))
					return err
				}))
			}
			for _, writer := range running {
				lab.Check(t, writer.Wait(t))
			}
			v.mount().Expect(t, "sqlite3 "+journal+".db 'PRAGMA integrity_check; SELECT count(*), count(DISTINCT n) FROM t'",
				fmt.Sprintf("ok\n%d|%[1]d", 2*rows))
		}
	})
}

// The emulated guest is too slow for initdb's thousand files.
func TestPostgresOnAllSquash(t *testing.T) {
	on(t, []server{ganesha3, ganesha41, builtin42}, func(t *testing.T, v volume) {
		first := v.mount()
		pg := lab.StartPostgres(t, first.User, first.Path("pgdata"))
		pg.Run("pgbench", "--initialize", "--quiet")
		pg.Run("pgbench", "--client=4", "--transactions=100")
		pg.Stop()
		first.Unmount()

		second := v.mount()
		second.Expect(t, "stat -c '%u %a' pgdata pgdata/PG_VERSION", "999 700\n999 600")
		pg = lab.StartPostgres(t, second.User, second.Path("pgdata"))
		pg.CheckPgbench(400)
		pg.Stop()
		pg.Run("pg_checksums", "--check")
	})
}
