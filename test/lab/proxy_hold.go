package lab

type heldCall struct {
	link   *link
	record *record
	name   string
}

// Hold keeps every call that matches from the server until Release, as a slow path in a
// network or a busy thread of a server would. Other calls overtake them.
func (p *Proxy) Hold(matches func(Call) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.holds = matches
}

// Held returns how many calls wait for Release.
func (p *Proxy) Held() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.held)
}

// Release ends a Hold and sends its calls on. Those of a connection that has closed are lost.
func (p *Proxy) Release() {
	p.mu.Lock()
	held := p.held
	p.holds, p.held = nil, nil
	for _, call := range held {
		p.calls[call.name]++
	}
	p.mu.Unlock()
	for _, call := range held {
		if _, err := call.link.server.Write(call.record.data); err != nil {
			call.link.close()
		}
	}
}
