// Package server_test runs `fusenfs serve` as an ordinary user, against real clients.
// fusenfs/server has the tests that send single operations.
package server_test

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }
