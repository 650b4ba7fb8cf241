package client

import (
	"maps"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// conformance holds what every version must do on every server. No case disturbs the server.
var conformance = map[string]func(*testing.T, site){
	"Create":                      testCreate,
	"Make":                        testMake,
	"SetAttr":                     testSetAttr,
	"LinkRenameRemove":            testLinkRenameRemove,
	"Names":                       testNames,
	"ReadDir":                     testReadDir,
	"Credentials":                 testCredentials,
	"Permissions":                 testPermissions,
	"SharedDirectories":           testSharedDirectories,
	"RenameRules":                 testRenameRules,
	"DirChange":                   testDirChange,
	"ListingWhileRemoving":        testListingWhileRemoving,
	"StaleHandles":                testStaleHandles,
	"Truncate":                    testTruncate,
	"Xattrs":                      testXattrs,
	"ReadWrite":                   testReadWrite,
	"ManyConnections":             testManyConnections,
	"Opens":                       testOpens,
	"OptionalCalls":               testOptionalCalls,
	"LocksExclude":                testLocksExclude,
	"LockOwners":                  testLockOwners,
	"LocksGoWithClose":            testLocksGoWithClose,
	"LocksSurviveReconnect":       testLocksSurviveReconnect,
	"LocksSurviveResume":          testLocksSurviveResume,
	"LocksOfDeadPredecessor":      testLocksOfDeadPredecessor,
	"ReadersLock":                 testReadersLock,
	"LocksGuardACounter":          testLocksGuardACounter,
	"LostReplies":                 testLostReplies,
	"LostRefusals":                testLostRefusals,
	"KeysAcrossResume":            testKeysAcrossResume,
	"StepsThatSucceed":            testStepsThatSucceed,
	"UnmetExpectations":           testUnmetExpectations,
	"FailedFirstWrite":            testFailedFirstWrite,
	"Contents":                    testContents,
	"ContentsAndPeek":             testContentsAndPeek,
	"TwoWrites":                   testTwoWrites,
	"XattrsWithOpen":              testXattrsWithOpen,
	"FollowUp":                    testFollowUp,
	"Peek":                        testPeek,
	"StepsWithLostReplies":        testStepsWithLostReplies,
	"RepeatOfRenameToAFreeName":   testRepeatOfRenameToAFreeName,
	"StepsAcrossResume":           testStepsAcrossResume,
	"RepeatSparesAnotherFile":     testRepeatSparesAnotherFile,
	"RepeatOfUnsentRename":        testRepeatOfUnsentRename,
	"InterruptOnlyDuringAnOutage": testInterrupt,
	"Soft":                        testSoft,
}

func runConformance(t *testing.T, cases map[string]func(*testing.T, site), server lab.Endpoint, export string, versions ...string) {
	for _, version := range versions {
		t.Run("v"+version, func(t *testing.T) {
			for name, test := range cases {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					test(t, newSite(t, server, export, version))
				})
			}
		})
	}
}

func TestGanesha(t *testing.T) {
	t.Parallel()
	runConformance(t, conformance, lab.StartGanesha(t, lab.GaneshaConfig{}).Endpoint, lab.NoSquash, "3", "4.1", "4.2")
}

func TestBuiltin(t *testing.T) {
	t.Parallel()
	// All of its clients act as one user, who cannot give files away.
	cases := maps.Clone(conformance)
	for _, name := range []string{"Credentials", "Permissions", "SharedDirectories", "SetAttr"} {
		delete(cases, name)
	}
	runConformance(t, cases, lab.StartBuiltin(t, lab.BuiltinConfig{}).Endpoint, "/", "4.2")
}

// TestKnfsd is one test because all its parts share one server, and the last restarts it.
func TestKnfsd(t *testing.T) {
	t.Parallel()
	k := lab.StartKnfsd(t)
	runConformance(t, conformance, k.Endpoint, lab.NoSquash, "3", "4.2")
	t.Run("ReadOnlyExport", func(t *testing.T) { testLockOnReadOnlyExport(t, k) })
	t.Run("Errors", func(t *testing.T) { testErrors(t, k.Endpoint) })
	t.Run("Reclaim", func(t *testing.T) { testReclaim(t, k.Endpoint, func() { k.Crash(t) }, "3", "4.2") })
}

// Linux 6.12 puts its replies together in another way than 6.1.
func TestNewerKnfsd(t *testing.T) {
	lab.NeedLong(t)
	t.Parallel()
	runConformance(t, conformance, lab.StartNewerKnfsd(t).Endpoint, lab.NoSquash, "4.2")
}

func TestReclaimOnGanesha(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{Lease: 10 * time.Second})
	testReclaim(t, g.Endpoint, g.Crash, "3", "4.1")
}
