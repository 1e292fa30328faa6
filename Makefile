GOLANGCI_LINT = go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
FUZZTIME ?= 30s

.PHONY: build test race lint interop fuzz bench clean

build:
	CGO_ENABLED=0 go build -o bin/weft ./cmd/weft

test:
	go test ./...

race:
	go test -race ./...

lint:
	go vet -tags interop ./...
	CGO_ENABLED=0 GOARCH=arm64 go vet ./...
	$(GOLANGCI_LINT) run ./...
	cd bench && go vet ./... && $(GOLANGCI_LINT) run ./...

# Needs root: see docs/testing.md.
interop:
	go test -tags interop -count 1 -timeout 25m -p 1 ./test/interop/...

fuzz:
	@set -e; for package in $$(go list ./...); do \
		for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
			go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) $$package; \
		done; \
	done

bench:
	go run -C bench .

clean:
	rm -rf bin
