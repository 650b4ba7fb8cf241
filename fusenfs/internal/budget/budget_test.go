package budget

import "testing"

const request = 1 << 20

func takeAll(a *Account) (taken int) {
	for a.Take(request) == nil {
		taken += request
	}
	return taken
}

func TestStalledVolumesLeaveRoomForOthers(t *testing.T) {
	const size, volumes = 256 << 20, 20
	budget, total := New(size), 0
	for i := range volumes {
		taken := takeAll(budget.Open(nil))
		if taken < guaranteedBytes || taken > size/2 {
			t.Errorf("volume %d could buffer %d bytes, want from %d to half of the budget", i, taken, guaranteedBytes)
		}
		total += taken
	}
	if total > size+volumes*guaranteedBytes {
		t.Errorf("all volumes buffer %d bytes, more than the budget and their guarantees", total)
	}
}

func TestUnmountingWakesWritersOfOtherVolumes(t *testing.T) {
	budget := New(64 << 20)
	stalled, waiting := budget.Open(nil), budget.Open(nil)
	held := takeAll(stalled)
	takeAll(waiting)
	retry := waiting.Take(request)

	stalled.Close()
	stalled.Release(held) // its writes return late, and must not be given back twice
	select {
	case <-retry:
	default:
		t.Fatal("the waiting writer was not woken")
	}
	takeAll(waiting)
	if waiting.held != 32<<20 {
		t.Errorf("the remaining volume holds %d bytes, want half of the budget", waiting.held)
	}
}
