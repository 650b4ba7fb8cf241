//go:build e2e

package e2e

import "testing"

// testDriverRestarts has the server stay up. TestUpgradesWithTheBuiltinServer restarts everything together.
func testDriverRestarts(t *testing.T, c *cluster) {
	w := c.newTenant(t).startWriter("fusenfs")
	c.replace(t, "holder", nodes[0])
	w.carriesOn("the holder's deletion")

	// Surviving this shows that the new holder has the mount.
	c.replace(t, "node", nodes[0])
	w.carriesOn("the plugin's deletion")
	w.finish()
}
