package owners_test

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// These tests leave the schedule to chance, to reach those that late_record_test.go does not.

func raceRounds() int { return 30 * *scale }

func awaitAll(t *testing.T, scripts ...*lab.Pending) {
	t.Helper()
	for _, script := range scripts {
		script.EndsWithin(lab.Patience * time.Duration(*scale-1))
		lab.Check(t, script.Wait(t))
	}
}

// racers mounts the volume on both nodes, with a directory that every user can write.
// The FIFOs $2/a and $2/b let their scripts keep step.
func racers(t *testing.T, s share) (a, b *lab.Mount, args []string) {
	t.Helper()
	a, b = s.mount(t, s.a, "volume", "lookupcache=positive"), s.mount(t, s.b, "volume", "lookupcache=positive")
	a.Sh(t, "mkdir -m 777 spool; sync spool")
	fifos := lab.TempDir(t)
	lab.Run(t, "mkfifo", "-m", "666", fifos+"/a", fifos+"/b")
	return a, b, []string{strconv.Itoa(raceRounds()), fifos}
}

const (
	// Each round of one script begins with the same round of the other. A script ends if the other fails.
	eachRoundA = `exec 3> "$2/a" 4< "$2/b"; for ((i = 0; i < $1; i++)); do echo >&3; read <&4; %s; done`
	eachRoundB = `exec 4< "$2/a" 3> "$2/b"; for ((i = 0; i < $1; i++)); do echo >&3; read <&4; %s; done`
)

func TestRaceOfTwoReplicas(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		a, b, args := racers(t, s)
		const round = `: >> spool/$i.log; mkdir -p spool/$i; : > spool/$i/$$`
		awaitAll(t,
			inBackground(a.As(1234, 1234), fmt.Sprintf(eachRoundA, round), args...),
			inBackground(b.As(1234, 1234), fmt.Sprintf(eachRoundB, round), args...))
		b.Remount()
		b.Expect(t, "echo $(find spool -mindepth 1 -printf '%U:%G\n' | sort | uniq -c)", fmt.Sprint(4*raceRounds(), " 1234:1234"))
	})
}

var changeOnSight = lab.NewFunc(func(rounds int) (lab.None, error) {
	deadline := time.Now().Add(time.Duration(rounds) * lab.Patience / 30)
	for i := 0; i < rounds; {
		path := fmt.Sprint("spool/", i)
		err := []func() error{
			func() error { return os.Chmod(path, 0o640) },
			func() error { return os.Chown(path, -1, 77) },
			func() error { return os.Chown(path, 55, 77) },
		}[i%3]()
		if err == nil {
			i++
		} else if !errors.Is(err, os.ErrNotExist) || time.Now().After(deadline) {
			return lab.None{}, err
		}
	}
	return lab.None{}, nil
})

func TestRaceOfAChangeWithItsCreate(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		a, b, args := racers(t, s)
		changer := b.Process(t)
		awaitAll(t, lab.Go(func() error {
			_, err := changeOnSight.Call(changer, raceRounds())
			return err
		}), inBackground(a.As(1234, 1234), `for ((i = 0; i < $1; i++)); do echo job > spool/$i; sleep 0.01; done`, args...))
		changer.Kill()
		a.Unmount()
		b.Remount()
		b.Expect(t, "echo $(find spool -type f -printf '%U:%G/%m\n' | sort | uniq -c)",
			fmt.Sprintf("%d 1234:1234/640 %[1]d 1234:77/644 %[1]d 55:77/644", raceRounds()/3))
	})
}

func TestRaceOfAKillWithCreates(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		for kill := range 2 * *scale {
			m := s.mount(t, s.a, "volume")
			m.Sh(t, "mkdir -p -m 777 spool")
			const forEver = `umask 077; for ((i = 0; ; i++)); do %s spool/$1-$i; done`
			name := fmt.Sprint("file", kill)
			files := inBackground(m.As(1234, 1234), fmt.Sprintf(forEver, ": >"), name)
			dirs := inBackground(m.As(1234, 1234), fmt.Sprintf(forEver, "mkdir"), fmt.Sprint("dir", kill))
			lab.Eventually(t, "some files", func() bool { return s.has("volume/spool/" + name + "-10") })
			lab.Eventually(t, "a directory", func() bool { return s.has(fmt.Sprintf("volume/spool/dir%d-0", kill)) })
			m.Plugin.Kill()
			_, _ = files.Wait(t), dirs.Wait(t) // only a failure ends them
		}
		s.mount(t, s.b, "volume").Expect(t, `find spool -mindepth 1 -printf '%U:%G %M\n' | sort -u`, "1234:1234 -rw-------\n1234:1234 drwx------")
	})
}
