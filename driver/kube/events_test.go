package kube

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
)

// eventsAnswered returns Events whose API hands each event to the test, and answers with the next status.
func eventsAnswered(t *testing.T, statuses ...int) (*Events, <-chan corev1.Event) {
	received, answers := make(chan corev1.Event), make(chan int, len(statuses))
	for _, status := range statuses {
		answers <- status
	}
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var event corev1.Event
		if err := json.NewDecoder(r.Body).Decode(&event); err != nil || r.Method+" "+r.URL.Path != "POST /api/v1/namespaces/shop/events" {
			t.Errorf("the API got %s %s: %v", r.Method, r.URL, err)
		}
		select {
		case received <- event:
			w.WriteHeader(<-answers)
		case <-t.Context().Done():
		}
	}))
	t.Cleanup(api.Close)
	client, err := NewClient(rest.Config{Host: api.URL})
	if err != nil {
		t.Fatal(err)
	}
	return NewEvents(t.Context(), client, "fusenfs-node", "node-1", slog.New(slog.DiscardHandler)), received
}

var db = Pod{Namespace: "shop", Name: "db-0", UID: "1234"}

func TestAnEventIsRetriedUnlessRefused(t *testing.T) {
	events, received := eventsAnswered(t, http.StatusForbidden, http.StatusServiceUnavailable, http.StatusCreated)
	events.Warn(db, "Refused", "first")
	events.Warn(db, "DeadMount", "second")
	<-received
	tried, retried := <-received, <-received
	if tried.Message != "second" || retried.Name != tried.Name {
		t.Errorf("after a refusal came %q as %s, then %s: want the second event twice, under one name", tried.Message, tried.Name, retried.Name)
	}
	if on := retried.InvolvedObject; on.Kind != "Pod" || on.Name != "db-0" || on.UID != "1234" || retried.Type != "Warning" || retried.Reason != "DeadMount" {
		t.Errorf("the event is %+v", retried)
	}
}

func TestWarnDoesNotWaitForASilentAPI(t *testing.T) {
	events, _ := eventsAnswered(t)
	for range queueLength + 10 {
		events.Warn(db, "DeadMount", "again")
	}
	if waiting := len(events.queue); waiting < queueLength-1 {
		t.Errorf("%d events wait, want a full queue", waiting)
	}
}
