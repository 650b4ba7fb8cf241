package clients

import (
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// fusenfsPatience is how long such a client may be silent about its recalls. Others may count on a whole lease.
const fusenfsPatience = 3 * time.Second

func (t *Table) recall(d *delegation) {
	if lately := t.delegations.contended[0]; len(lately) < t.limits.Delegations {
		lately[d.handle] = true
	}
	t.sendRecall(d)
}

func (d *delegation) listed() bool { return d.client.delegations[d.id.Other] == d }

func (t *Table) sendRecall(d *delegation) {
	c := d.client
	if d.recalled || !d.listed() {
		return
	}
	d.recalled, d.recalledAt = true, time.Now()
	t.callBack(c, callback{
		op: &wire.CBRecall{StateID: d.id, Handle: d.handle},
		// A fusenfs client frees what is recalled, so it also hears of a revoked one, whose grant it may have lost.
		wanted: func() bool { return d.listed() && (!d.revoked || c.isFusenfs()) },
		sentAt: &d.sentAt,
	})
	t.revokeWhenDue(d)
}

// noteAnswer follows a call about d.
func (d *delegation) noteAnswer() {
	if d.recalled {
		d.client.answeredRecallAt = time.Now()
	}
}

// deadline moves for as long as d's holder keeps working through its recalls. They are sent one in each round
// trip, so of thousands at once the last leaves long after the change, and its return waits behind the others too.
func (t *Table) deadline(d *delegation) time.Time {
	c, patience := d.client, t.lease
	if c.isFusenfs() {
		patience = min(patience, fusenfsPatience)
	}
	if d.sentAt.IsZero() {
		return latest(d.recalledAt, c.calledBackAt, c.answeredRecallAt).Add(patience)
	}
	// One that is passed over while others come back gets a lease, and no more.
	return d.sentAt.Add(min(latest(d.sentAt, c.answeredRecallAt).Sub(d.sentAt)+patience, t.lease))
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

func (t *Table) revokeWhenDue(d *delegation) {
	c := d.client
	switch wait := time.Until(t.deadline(d)); {
	case !d.listed():
	case c.revoked > 0 && c.isFusenfs():
		// One revocation ends its trust in all. Otherwise each file of a dead node would cost a wait of its own.
		t.revoke(d, c.flaggedAt)
	case wait > 0:
		t.after(wait, func() { t.revokeWhenDue(d) })
	default:
		if c.revoked == 0 {
			c.flaggedAt = time.Now()
			t.log.Warn("revoking the delegations that a client does not return", "client", c.owner, "after", time.Since(d.recalledAt).Round(time.Second))
		}
		t.revoke(d, time.Now())
	}
}

// revoke keeps any reply from confirming the client's delegations until d is freed. The last
// that did was made before unconfirmedSince, and may still be on its way.
func (t *Table) revoke(d *delegation, unconfirmedSince time.Time) {
	d.revoked = true
	d.client.revoked++
	t.after(time.Until(unconfirmedSince.Add(trustMargin)), func() { t.withdraw(d) })
}
