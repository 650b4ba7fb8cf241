package owners_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// filled makes a volume with awkward names and many owners, and returns what pods see of it.
func (s site) filled(t *testing.T) (source, listing string) {
	t.Helper()
	m := s.a.Mount(t, s.provision(t), "")
	defer m.Unmount()
	return m.Source, m.Sh(t, `mkdir dir; mkfifo fifo; ln -s dir link; i=100
		for name in plain ' spaces ' $'new\nline' $'cr\r' 'q"uo\te' '#hash' end café; do
			echo $i > "dir/$name"; chown $((i++)):$((i * 2)) "dir/$name"
		done
		ln dir/plain hard; chown -h 7:8 . dir fifo link; chmod 4510 hard; chmod 2750 dir; `+listAll)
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

func (s site) expectDetected(t *testing.T, source string) {
	t.Helper()
	for _, options := range []string{"vers=4.1", "ro,vers=3"} {
		if _, err := s.a.TryMount(t, source, options); err == nil || !strings.Contains(err.Error(), "fusenfs owners import") {
			t.Fatalf("with %s, mounting the restored volume gave %v", options, err)
		}
	}
	if out, err := s.a.Fusenfs(t, "owners", "export", source); err == nil || strings.Contains(out, "plain") {
		t.Errorf("export gave %s, %v", out, err)
	}
}

func TestRestoreIsDetectedAndRepaired(t *testing.T) {
	lab.Require(t, "rsync")
	for name, script := range map[string]string{
		"rsync to a new place":       "rsync -aHS volume/ copy/; rm -r volume; mv copy volume",
		"into the emptied directory": "tar -cf backup.tar -C volume .; find volume -mindepth 1 -delete; tar -xpf backup.tar -C volume",
		"over the same files":        "cp -a volume copy; rm volume/fifo; cp -a copy/. volume/",
		"rsync of what differs":      "cp -a volume copy; touch -d tomorrow volume/.fusenfs/owners/0* volume/hard; rsync -aH copy/ volume/",
		"without symlinks":           "rm volume/.fusenfs/owners/anchor",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			source, want := s.filled(t)
			list := s.run(t, `"$1" owners export "$2"`, source)
			s.whileStopped(t, lab.AllSquash, script)
			s.expectDetected(t, source)

			out, err := s.importList(t, list, source)
			lab.Check(t, err)
			expect(t, "import", out, "owners set: 13; listed but not found: 0; found but not listed: 0")
			s.b.Mount(t, source, "").Expect(t, listAll, want)
			expect(t, "a second export", s.run(t, `"$1" owners export -o vers=3 "$2"`, source), list)
		})
	}
}

func TestDoctorNamesTheRepair(t *testing.T) {
	s := newSite(t)
	s.filled(t)
	s.whileStopped(t, lab.AllSquash, "cp -a volume copy")
	if out, err := s.a.Fusenfs(t, "doctor", s.Source(lab.AllSquash+"/copy")); err == nil || !strings.Contains(strings.Join(strings.Fields(out), " "), "fusenfs owners import") {
		t.Errorf("doctor said %s, %v", out, err)
	}
}

func TestHarmlessChangesOnTheServerAreNoRestore(t *testing.T) {
	s := newSite(t)
	source, want := s.filled(t)
	s.whileStopped(t, lab.AllSquash, "chown -hR 65534:65534 volume; cp -al volume linked-backup; mv volume moved; mv moved volume")
	m := s.a.Mount(t, source, "")
	m.Expect(t, listAll, want)
	m.Unmount()
	s.ChangeFSID()
	s.a.Mount(t, source, "vers=3").Expect(t, listAll, want)
}

func TestRepairFromTheSavedList(t *testing.T) {
	s := newSite(t)
	source, want := s.filled(t)
	if out, err := s.a.Fusenfs(t, "owners", "export", "--saved", source); err == nil || !strings.Contains(out, "owners.list") {
		t.Errorf("with no saved list: %s, %v", out, err)
	}
	// A volume with a size is walked at once.
	s.whileStopped(t, lab.AllSquash, `echo '{"version":1,"bytes":1000000}' > volume/.fusenfs/size`)
	m := s.a.Mount(t, source, "")
	lab.Eventually(t, "the list is saved", func() bool {
		_, err := os.Stat(s.Path(lab.AllSquash, "volume/.fusenfs/owners.list"))
		return err == nil
	})
	m.Unmount()
	s.whileStopped(t, lab.AllSquash, "cp -a volume copy")
	source = s.Source(lab.AllSquash + "/copy")
	s.run(t, `"$1" owners export --saved "$2" | "$1" owners import "$2"`, source)
	s.a.Mount(t, source, "").Expect(t, listAll, want)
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

func TestResetStartsAfresh(t *testing.T) {
	s := newSite(t)
	source, _ := s.filled(t)
	// As an import leaves it when it is killed between its two renames.
	s.whileStopped(t, lab.AllSquash, "cd volume/.fusenfs; cp -a owners owners.new; mv owners owners.old")
	s.expectDetected(t, source)
	s.run(t, `"$1" owners reset "$2"`, source)
	s.a.Mount(t, source, "").Expect(t, "chown 3 hard; "+owners("hard dir"), "3:0/700 0:0/700")
	expect(t, ".fusenfs", s.onServer(t, lab.AllSquash, "ls volume/.fusenfs"), "owners")
}

func TestImportKilledBetweenItsRenames(t *testing.T) {
	s := newSite(t)
	source, _ := s.filled(t)
	const list = "fusenfs owners 1\np 1 1 0600 \"fifo\"\nend"
	proxy := lab.StartProxy(t, s.Endpoint)
	proxy.BlackHoleAtReply(func(call lab.Call) bool {
		return call.Name == "RENAME" && bytes.Contains(call.Message, []byte("owners.old"))
	})
	cmd := s.a.Command(lab.Binary(t), "owners", "import", "-o", "vers=3", proxy.Source(lab.AllSquash+"/volume"))
	cmd.Stdin = strings.NewReader(list)
	first := lab.Start(t, "the first import", cmd)
	first.Await(func() bool { return proxy.DroppedReplies() == 1 })
	first.Kill()
	s.expectDetected(t, source)

	_, err := s.importList(t, list, source)
	lab.Check(t, err)
	s.a.Mount(t, source, "").Expect(t, owners("fifo dir hard"), "1:1/600 7:8/2750 100:202/4510")
	expect(t, ".fusenfs", s.onServer(t, lab.AllSquash, "ls volume/.fusenfs"), "owners")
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
