package options

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// documented returns the options in the first column of the tables under each main heading.
func documented(t *testing.T) map[string][]string {
	page, err := os.ReadFile("../../docs/parameters.md")
	if err != nil {
		t.Fatal(err)
	}
	code := regexp.MustCompile("`([^`]+)`")
	sections, heading := map[string][]string{}, ""
	for line := range strings.Lines(string(page)) {
		if title, ok := strings.CutPrefix(line, "## "); ok {
			heading = strings.TrimSpace(title)
		} else if heading != "" && strings.HasPrefix(line, "|") {
			for _, match := range code.FindAllStringSubmatch(strings.Split(line, "|")[1], -1) {
				sections[heading] = append(sections[heading], match[1])
			}
		}
	}
	return sections
}

func TestDocsMatchTheCode(t *testing.T) {
	listed := map[string]bool{}
	for heading, words := range documented(t) {
		for _, word := range words {
			name, _, _ := strings.Cut(strings.ToLower(word), "=")
			listed[name] = true
			treatment := "Honoured"
			if setting, _, err := interpret(word); err != nil {
				treatment = "Refused"
			} else if setting == "" {
				treatment = "Accepted without effect"
			}
			if treatment != heading {
				t.Errorf("%s is listed under %q, but belongs under %q", word, heading, treatment)
			}
		}
	}
	for name := range rules {
		if !listed[name] {
			t.Errorf("docs/parameters.md lacks %s", name)
		}
	}
}

func TestRefusalsNameTheOption(t *testing.T) {
	for _, word := range documented(t)["Refused"] {
		if _, err := Parse("hard," + word); err == nil || !strings.Contains(err.Error(), word) || strings.Contains(err.Error(), "no such option") {
			t.Errorf("%s: got %v, want its name and a reason", word, err)
		}
	}
}
