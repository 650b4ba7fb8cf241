package sanity

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/test/lab"
)

// newSecret returns certificates for the name "nfs".
func newSecret(t *testing.T) pairs { return lab.NewSecret(t, "nfs") }

func TestCertificatesComeFromSecrets(t *testing.T) {
	t.Parallel()
	secret := newSecret(t)
	b := lab.StartBuiltin(t, trusting(t, secret))
	c, n := startController(t, "--log-level=debug"), startNode(t, "--log-level=debug")
	class := mutualTLS(b)

	_, err := c.tryCreate(claim("pvc-1", class))
	expectRefusal(t, err, codes.InvalidArgument, "tls.crt")
	c.secrets, n.secrets = secret, secret
	v := c.create(claim("pvc-1", class))
	p := n.run(v)
	p.Sh(t, "echo data >file")
	n.killAndStart()
	lab.Check(t, p.publish())
	p.Expect(t, "cat file", "data")
	p.stop()
	snapshot := c.snapshot("snap", v, nil)
	c.expectSnapshots(snapshot)

	// A connection that another Secret opened is not lent to this one.
	c.secrets = with(newSecret(t), pairs{"ca.crt": secret["ca.crt"]})
	expectRefusal(t, c.tryDelete(v.GetVolumeId()), codes.FailedPrecondition, "certificate")
	if key := strings.Split(secret["tls.key"], "\n")[1]; strings.Contains(c.Log()+n.Log()+v.String()+snapshot.String(), key) {
		t.Error("the private key is in a log or an id")
	}
	c.secrets = secret
	c.killAndStart()
	c.deleteSnapshot(snapshot)
	c.delete(v)
	expectNames(t, b.Dir, ".fusenfs-server")
}

func TestCallsAreCountedAndLogged(t *testing.T) {
	t.Parallel()
	address := lab.NewLoopback(t).Address(9808)
	c := startController(t, "--metrics-address", address)
	expectRefusal(t, c.tryDelete("v1:nas.invalid#/#\n.."), codes.InvalidArgument)
	c.AwaitLog(`method=DeleteVolume code=InvalidArgument`)
	c.AwaitLog(`volume="v1:nas.invalid#/#\n.."`)

	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address+"/metrics", nil)
	lab.Check(t, err)
	reply, err := new(http.Transport).RoundTrip(request)
	lab.Check(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	lab.Check(t, err)
	if want := `fusenfs_csi_call_seconds_count{code="InvalidArgument",method="DeleteVolume"} 1`; !strings.Contains(string(text), want) {
		t.Errorf("the metrics lack %s", want)
	}
}
