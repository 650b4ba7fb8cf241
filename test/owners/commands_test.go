package owners_test

import (
	"path/filepath"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// awkwardTree makes 13 names, some of them awkward, with many owners.
const awkwardTree = `mkdir dir; mkfifo fifo; ln -s dir link; i=100
	for name in plain ' spaces ' $'new\nline' $'cr\r' 'q"uo\te' '#hash' end café; do
		echo $i > "dir/$name"; chown $((i++)):$((i * 2)) "dir/$name"
	done
	ln dir/plain hard; chown -h 7:8 . dir fifo link; chmod 4510 hard; chmod 2750 dir
	`

// filled makes a volume of awkwardTree, and returns what pods see of it.
func (s site) filled(t *testing.T) (source, listing string) {
	t.Helper()
	m := s.a.Mount(t, s.provision(t), "")
	defer m.Unmount()
	return m.Source, m.Sh(t, awkwardTree+listAll)
}

// run is a script in which $1 is fusenfs and $2 a source.
func (s site) run(t *testing.T, script, source string) string {
	t.Helper()
	return s.a.Sh(t, script, lab.Binary(t), source)
}

func (s site) importList(t *testing.T, list, source string) (string, error) {
	t.Helper()
	return s.a.Try(`"$1" owners import "$2" <<< "$3"`, lab.Binary(t), source, list)
}

func TestImportIsAllOrNothing(t *testing.T) {
	s := newSite(t)
	source, want := s.filled(t)
	const good = "fusenfs owners 1\np 1 1 0600 \"fifo\"\n"
	for list, message := range map[string]string{
		good + "f 1 1 9 \"hard\"\nend": "line 3: the mode",
		good:                           "cut short",
		good + "f 1 1 600 \"hard\"\nf 2 2 600 \"dir/plain\"\nend":     "lines 3 and 4 disagree",
		"fusenfs owners 1\nd 1 1 700 \".\"\nf 1 1 600 \"other\"\nend": "none of the listed files",
	} {
		if out, err := s.importList(t, list, source); err == nil || !strings.Contains(out, message) {
			t.Errorf("want a failure with %q, got %s, %v", message, out, err)
		}
	}
	m := s.a.Mount(t, source, "")
	m.Expect(t, listAll, want)

	out, err := s.importList(t, good+"f 1 1 600 \"gone\"\nf 1 1 600 \"dir\"\nend", source)
	if err != nil || !strings.Contains(out, `"gone"`) || !strings.HasSuffix(out, "owners set: 1; listed but not found: 2; found but not listed: 12") {
		t.Errorf("got %s, %v", out, err)
	}
	awaitOutput(t, m, owners("fifo dir hard"), "1:1/600 7:8/2750 100:202/4510")
	expect(t, "the real mode", s.onServer(t, lab.AllSquash, "stat -c %a volume/fifo"), "600")
}

func TestImportIntoAVolumeWithNoUsableOwners(t *testing.T) {
	s := newSite(t)
	source, want := s.filled(t)
	list := s.run(t, `"$1" owners export "$2"`, source)
	s.onServer(t, lab.AllSquash, "cp -a volume whole; cd whole; "+loseTables+loseNames+"cp -a . ../part")
	const short, state = "fusenfs owners 1\np 1 1 0600 \"fifo\"\nend", `find part -printf '%p %s %m\n' | sort; find part -type f -exec cksum {} + | sort`

	source, before := s.Source(lab.AllSquash+"/part"), s.onServer(t, lab.AllSquash, state)
	if out, err := s.importList(t, short, source); err == nil || !strings.Contains(out, "--partial") {
		t.Errorf("a list that leaves files out gave %s, %v", out, err)
	}
	expect(t, "the server's files", s.onServer(t, lab.AllSquash, state), before)
	s.a.Sh(t, `"$1" owners import --partial "$2" <<< "$3"`, lab.Binary(t), source, short)
	s.a.Mount(t, source, "").Expect(t, owners("fifo dir"), "1:1/600 0:0/700")

	source = s.Source(lab.AllSquash + "/whole")
	if out, err := s.importList(t, list, source); err != nil || !strings.HasSuffix(out, "owners set: 13; listed but not found: 0; found but not listed: 0") {
		t.Fatalf("a whole list gave %s, %v", out, err)
	}
	s.b.Mount(t, source, "").Expect(t, listAll, want)
	expect(t, "a second export", s.run(t, `"$1" owners export -o vers=3 "$2"`, source), list)

	s.onServer(t, lab.AllSquash, "cp -a whole copy")
	s.b.Mount(t, s.Source(lab.AllSquash+"/copy"), "").Expect(t, listAll, want)
}

func TestResetStartsAfresh(t *testing.T) {
	s := newSite(t)
	source, _ := s.filled(t)
	// As an import leaves it when it is killed between its two renames.
	s.whileStopped(t, lab.AllSquash, "cd volume/.fusenfs; cp -a owners owners.new; mv owners owners.old")
	s.run(t, `"$1" owners reset "$2"`, source)
	s.a.Mount(t, source, "").Expect(t, "chown 3 hard; "+owners("hard dir"), "3:0/700 0:0/700")
	expect(t, ".fusenfs", s.onServer(t, lab.AllSquash, "echo $(ls volume/.fusenfs)"), "has.owners owners")
}

func TestDoctorNamesTheRepair(t *testing.T) {
	s := newSite(t)
	s.filled(t)
	s.onServer(t, lab.AllSquash, "cp -a volume copy; cd copy; "+loseTables+loseNames)
	if out, err := s.a.Fusenfs(t, "doctor", s.Source(lab.AllSquash+"/copy")); err == nil || !strings.Contains(strings.Join(strings.Fields(out), " "), "fusenfs owners") {
		t.Errorf("doctor said %s, %v", out, err)
	}
}

func TestImportKilledBetweenItsRenames(t *testing.T) {
	s := newSite(t)
	source, _ := s.filled(t)
	const list = "fusenfs owners 1\np 1 1 0600 \"fifo\"\nend"
	proxy := lab.StartProxy(t, s.Endpoint)
	proxy.BlackHoleAtReply(retiresTheStore)
	cmd := s.a.Command(lab.Binary(t), "owners", "import", "-o", "vers=3", proxy.Source(lab.AllSquash+"/volume"))
	cmd.Stdin = strings.NewReader(list)
	first := lab.Start(t, "the first import", cmd)
	first.Await(func() bool { return proxy.DroppedReplies() == 1 })
	first.Kill()
	s.onServer(t, lab.AllSquash, "test ! -e volume/.fusenfs/owners")

	_, err := s.importList(t, list, source)
	lab.Check(t, err)
	s.a.Mount(t, source, "").Expect(t, owners("fifo dir hard"), "1:1/600 7:8/2750 100:202/4510")
	expect(t, ".fusenfs", s.onServer(t, lab.AllSquash, "echo $(ls volume/.fusenfs)"), "has.owners owners")
}

func TestProgressShowsOnATerminal(t *testing.T) {
	lab.Require(t, "script")
	s := newSite(t)
	source, _ := s.filled(t)
	list := filepath.Join(lab.TempDir(t), "list")
	for _, command := range []string{"export " + source + " > ", "import " + source + " < "} {
		if out := lab.Run(t, "script", "-qec", lab.Binary(t)+" owners "+command+list, "/dev/null"); !strings.Contains(out, "\r13 files") {
			t.Errorf("%s showed %q", command, out)
		}
	}
}
