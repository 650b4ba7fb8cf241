// Package driver is the CSI face of fusenfs: it checks requests, hands them to the packages
// volume and fusenfs, and turns their failures into gRPC codes. On a node, staging makes a
// volume's one FUSE mount, and publishing binds that into a pod's directory.
//
// Lock order: a node's call takes the lock of its one volume (Node.locked) before any lock of
// those packages. An fsGroup is applied, a republish is answered, and statistics are read, without it.
package driver

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"fusenfs.io/csi/fusenfs/metrics"
)

// stopTime is how long calls under way may take to finish once the server is told to stop.
const stopTime = 2 * time.Second

// Server serves CSI on a Unix socket.
type Server struct {
	*grpc.Server
	listener net.Listener
	log      *slog.Logger
}

func socketOf(endpoint string) (string, error) {
	socket, ok := strings.CutPrefix(endpoint, "unix://")
	if !ok || socket == "" {
		return "", fmt.Errorf("endpoint %q: write unix://PATH, such as unix:///csi/csi.sock", endpoint)
	}
	return socket, nil
}

// Listen takes over the socket at unix://PATH and offers the identity service on it.
func Listen(ctx context.Context, endpoint, version string, log *slog.Logger) (*Server, error) {
	socket, err := socketOf(endpoint)
	if err != nil {
		return nil, err
	}
	if info, err := os.Lstat(socket); err == nil && info.Mode().Type() == fs.ModeSocket {
		if err := os.Remove(socket); err != nil {
			return nil, err
		}
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	// A successor may own the path by the time this process stops.
	listener.(*net.UnixListener).SetUnlinkOnClose(false)
	s := &Server{listener: listener, log: log}
	s.Server = grpc.NewServer(grpc.UnaryInterceptor(s.intercept))
	csi.RegisterIdentityServer(s, identity{version: version})
	return s, nil
}

// Serve answers calls until ctx ends. It does not wait long for one that is stuck: Kubernetes repeats it.
func (s *Server) Serve(ctx context.Context) error {
	s.log.Info("serving CSI", "socket", s.listener.Addr().String())
	ended := make(chan error, 1)
	go func() { ended <- s.Server.Serve(s.listener) }()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
	}
	go s.GracefulStop()
	select {
	case <-ended:
	case <-time.After(stopTime):
	}
	return nil
}

func (s *Server) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	start := time.Now()
	ctx = context.WithValue(ctx, quietKey{}, new(bool))
	reply, err := handle(ctx, request)
	answer, method, took := statusOf(err), path.Base(info.FullMethod), time.Since(start)
	metrics.CSICalls.WithLabelValues(method, answer.Code().String()).Observe(took.Seconds())
	s.logCall(ctx, method, request, answer, took)
	return reply, answer.Err()
}

type quietKey struct{}

// logQuietly marks a call as routine, so that its success is logged only at the debug level.
func logQuietly(ctx context.Context) {
	if quiet, ok := ctx.Value(quietKey{}).(*bool); ok {
		*quiet = true
	}
}

// logCall names what a call was about. It never prints a whole request, which may hold secrets.
func (s *Server) logCall(ctx context.Context, method string, request any, answer *status.Status, took time.Duration) {
	level, fields := slog.LevelInfo, []any{"method", method, "code", answer.Code().String(), "took", took}
	if strings.Contains(method, "Get") || strings.HasPrefix(method, "List") || method == "Probe" || *ctx.Value(quietKey{}).(*bool) {
		level = slog.LevelDebug
	}
	if answer.Code() != codes.OK {
		level, fields = slog.LevelWarn, append(fields, "error", answer.Message())
	}
	if r, ok := request.(interface{ GetName() string }); ok {
		fields = append(fields, "name", r.GetName())
	}
	if r, ok := request.(interface{ GetVolumeId() string }); ok {
		fields = append(fields, "volume", r.GetVolumeId())
	}
	if r, ok := request.(interface{ GetSnapshotId() string }); ok {
		fields = append(fields, "snapshot", r.GetSnapshotId())
	}
	if r, ok := request.(interface{ GetTargetPath() string }); ok {
		fields = append(fields, "target", r.GetTargetPath())
	}
	s.log.Log(ctx, level, "CSI call", fields...)
}
