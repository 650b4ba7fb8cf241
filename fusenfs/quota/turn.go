package quota

// turn is a lock that is held while waiting for the server. Unlike a wait for a sync.Mutex, a wait
// for it lets a simulation's clock run on.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) Lock() { t <- struct{}{} }

func (t turn) Unlock() { <-t }
