package builtin

import (
	"encoding/json"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.yaml.in/yaml/v3"
	"k8s.io/client-go/rest"

	"fusenfs.io/csi/driver/kube"
	"fusenfs.io/csi/test/lab"
)

type object = map[string]any

// fakeAPI stores objects under "resource/name". Its pods succeed at once.
type fakeAPI struct {
	mu      sync.Mutex
	objects map[string]object
	created []string
}

// newCluster takes the objects that exist, in YAML.
func newCluster(t *testing.T, existing string) (Cluster, *fakeAPI) {
	api := &fakeAPI{objects: map[string]object{}}
	lab.Check(t, yaml.Unmarshal([]byte(existing), &api.objects))
	for key, o := range api.objects {
		merge(o, object{"metadata": object{"name": path.Base(key)}})
	}
	server := httptest.NewServer(api)
	t.Cleanup(server.Close)
	client, err := kube.NewClient(rest.Config{Host: server.URL, QPS: -1})
	lab.Check(t, err)
	return Cluster{Client: client, Namespace: "storage", Log: slog.New(slog.DiscardHandler)}, api
}

func (a *fakeAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, key, _ := strings.Cut(r.URL.Path, "/v1/")
	key = strings.TrimPrefix(key, "namespaces/storage/")
	var body object
	_ = json.NewDecoder(r.Body).Decode(&body) // some requests have none
	answer := a.objects[key]
	switch {
	case r.Method == http.MethodPost:
		key += "/" + body["metadata"].(object)["name"].(string)
		if a.objects[key] != nil {
			w.WriteHeader(http.StatusConflict)
			return
		}
		body["status"] = object{"phase": "Succeeded"}
		answer, a.objects[key], a.created = body, body, append(a.created, key)
	case !strings.Contains(key, "/"):
		var items []object
		for _, name := range slices.Sorted(maps.Keys(a.objects)) {
			if path.Dir(name) == key {
				items = append(items, a.objects[name])
			}
		}
		answer = object{"items": items}
	case answer == nil:
		w.WriteHeader(http.StatusNotFound)
		return
	case r.Method == http.MethodPatch:
		merge(answer, body)
	case r.Method == http.MethodDelete:
		delete(a.objects, key)
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer) // the client reports a short answer
}

func merge(target, patch object) {
	for key, value := range patch {
		inner, isObject := value.(object)
		if old, wasObject := target[key].(object); isObject && wasObject {
			merge(old, inner)
		} else if target[key] = value; value == nil {
			delete(target, key)
		}
	}
}

// text returns an object, or one of its fields, as JSON.
func (a *fakeAPI) text(key string, field ...string) string {
	a.mu.Lock()
	defer a.mu.Unlock()
	var value any = a.objects[key]
	for _, name := range field {
		value = value.(object)[name]
	}
	text, _ := json.Marshal(value) // it came from JSON or YAML
	return string(text)
}

func (a *fakeAPI) expect(t *testing.T, key, want string) {
	t.Helper()
	if got := a.text(key); !strings.Contains(got, want) {
		t.Errorf("%s lacks %s:\n%s", key, want, got)
	}
}
