package lab

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// PostgresUID is the user and group that the stock PostgreSQL image drops to.
const PostgresUID = 999

// Postgres is a server that listens only on a Unix socket.
type Postgres struct {
	Daemon *Daemon

	t            testing.TB
	root         User
	bin          string
	data, socket string
}

// As the stock image's entry point does, root prepares the data directory and uid 999 does the rest.
const prepareDataScript = `
mkdir -p "$1"
chmod 700 "$1"
find "$1" ! -user 999 -exec chown 999 {} +
`

// initdb insists on a name for its uid, which the image has in its own /etc/passwd.
const namePostgresScript = `
echo 'postgres:x:999:999::/:/bin/sh' >"$1/passwd"
mount --bind "$1/passwd" /etc/passwd
`

// StartPostgres starts a server on the directory data, and runs initdb first if it is empty.
// root is a namespace's root, such as a Mount's User.
func StartPostgres(t testing.TB, root User, data string) *Postgres {
	t.Helper()
	needSandbox(t)
	installed, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb") // the pattern is sound
	if len(installed) == 0 {
		missing(t, "PostgreSQL")
	}
	p := &Postgres{t: t, root: root.In("/"), bin: filepath.Dir(installed[len(installed)-1]), data: data, socket: TempDir(t)}
	p.root.Sh(t, namePostgresScript, p.socket)
	p.Start()
	return p
}

// Start starts a server that was stopped or killed.
func (p *Postgres) Start() {
	p.t.Helper()
	p.root.Sh(p.t, prepareDataScript, p.data)
	p.user().Sh(p.t, `[ -s "$2/PG_VERSION" ] || "$1/initdb" --auth=trust --data-checksums "$2"`, p.bin, p.data)
	p.Daemon = Start(p.t, "postgres", p.Command("postgres", "-D", p.data, "-k", p.socket, "-h", "",
		"-c", "shared_buffers=16MB", "-c", "dynamic_shared_memory_type=mmap"))
	p.Daemon.AwaitLog("database system is ready to accept connections")
}

// Stop makes a fast shutdown.
func (p *Postgres) Stop() {
	p.t.Helper()
	p.Daemon.Signal(syscall.SIGINT)
	Check(p.t, p.Daemon.Wait())
}

func (p *Postgres) user() User { return p.root.As(PostgresUID, PostgresUID) }

// Command returns one of PostgreSQL's programs, such as pgbench, aimed at this server.
func (p *Postgres) Command(program string, args ...string) *exec.Cmd {
	cmd := p.user().Command(filepath.Join(p.bin, program), args...)
	cmd.Env = append(cmd.Env, "PGHOST="+p.socket, "PGDATA="+p.data)
	return cmd
}

// Run runs Command to its end and returns its output. A failure ends the test.
func (p *Postgres) Run(program string, args ...string) string {
	p.t.Helper()
	out, err := output(p.Command(program, args...))
	Check(p.t, err)
	return out
}

// Query returns the rows of a query, one on each line.
func (p *Postgres) Query(sql string) string {
	p.t.Helper()
	return p.Run("psql", "--no-psqlrc", "--tuples-only", "--no-align", "--command", sql)
}

// CheckPgbench fails the test unless pgbench's tables hold that many transactions, whole.
func (p *Postgres) CheckPgbench(transactions int) {
	p.t.Helper()
	got := p.Query(`SELECT count(*),
		coalesce(sum(delta), 0) = ALL (VALUES
			((SELECT sum(abalance) FROM pgbench_accounts)),
			((SELECT sum(tbalance) FROM pgbench_tellers)),
			((SELECT sum(bbalance) FROM pgbench_branches))),
		(SELECT count(*) FROM pgbench_accounts) = (SELECT count(*) * 100000 FROM pgbench_branches)
		FROM pgbench_history`)
	if want := fmt.Sprintf("%d|t|t", transactions); got != want {
		p.t.Errorf("transactions|balances agree|all accounts there = %s, want %s", got, want)
	}
}
