GOLANGCI_LINT = go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
FUZZTIME ?= 30s

OUT ?= .
PREFIX ?= /usr/local
CFLAGS ?= -O2 -g

# Not every shell expands the ~ of PREFIX=~/.local.
TARGET = $(DESTDIR)$(if $(filter ~ ~/%,$(firstword $(PREFIX))),$(HOME)$(patsubst ~%,%,$(PREFIX)),$(PREFIX))
LIB = $(OUT)/lib/weft
SHIMS = $(LIB)/libweft-dropin.so $(LIB)/libibverbs.so.1 $(LIB)/librdmacm.so.1
HEADERS = $(wildcard dropin/shim/*.h dropin/shim/*/*.h dropin/engine/*.h dropin/internal/*/*.h)
SHIM_FLAGS = -std=gnu11 -D_GNU_SOURCE -U_FORTIFY_SOURCE -Wall -Wextra -fPIC -fvisibility=hidden -fno-plt
LINK_SHIM = $(CC) $(CPPFLAGS) $(CFLAGS) $(SHIM_FLAGS) -shared -o $@ $(filter %.c %.so %.so.1,$^) \
	$(LDFLAGS) -Wl,-soname,$(@F),-rpath,'$$ORIGIN',-z,defs,-z,nodelete $(addprefix -Xlinker --version-script=,$(filter %.map,$^)) -ldl -lpthread

.PHONY: all build dropin engine install test race lint interop fuzz bench clean

all: build dropin

build:
	CGO_ENABLED=0 go build -o $(OUT)/bin/weft ./cmd/weft

dropin: $(SHIMS) $(LIB)/valgrind.supp engine

$(LIB)/valgrind.supp: dropin/engine/valgrind.supp | $(LIB)
	cp $< $@

engine: | $(LIB)
	./dropin/engine/build.sh $(LIB)/libweft-engine.so

$(LIB):
	@printf '#include <%s>\n' infiniband/verbs.h rdma/rdma_cma.h | $(CC) $(CPPFLAGS) -E - >/dev/null || { \
		echo 'The drop-in needs a C compiler and the headers of rdma-core: apt install gcc libibverbs-dev librdmacm-dev' >&2; \
		echo '`make build` builds the command alone.' >&2; exit 1; }
	mkdir -p $@

$(LIB)/libweft-dropin.so: $(wildcard dropin/shim/preload/*.c) $(HEADERS) | $(LIB)
	$(LINK_SHIM)

$(LIB)/libibverbs.so.1: $(wildcard dropin/shim/ibverbs/*) $(HEADERS) $(LIB)/libweft-dropin.so
	$(LINK_SHIM)
	ln -sf $(@F) $(basename $@)

$(LIB)/librdmacm.so.1: $(wildcard dropin/shim/rdmacm/*) $(HEADERS) $(LIB)/libibverbs.so.1 $(LIB)/libweft-dropin.so
	$(LINK_SHIM)
	ln -sf $(@F) $(basename $@)

# The libraries have a directory of their own, so they replace none of the system's.
# Without Go, as under sudo, this installs what make has built.
install: $(if $(shell command -v go),all)
	$(if $(filter ~%,$(firstword $(TARGET))),$(error the shell has not expanded $(TARGET); give a full path))
	@ls $(OUT)/bin/weft $(SHIMS) $(LIB)/libweft-engine.so >/dev/null || { echo 'Run `make` first, with Go on the PATH.' >&2; exit 1; }
	install -D $(OUT)/bin/weft '$(TARGET)/bin/weft'
	install -D -m 644 -t '$(TARGET)/lib/weft' $(SHIMS) $(LIB)/libweft-engine.so $(LIB)/valgrind.supp
	cp -Pf $(LIB)/libibverbs.so $(LIB)/librdmacm.so '$(TARGET)/lib/weft'

test:
	go test ./...

race:
	go test -race ./...

lint:
	go vet -tags interop,dropin ./...
	$(CC) $(SHIM_FLAGS) -Werror -fsyntax-only dropin/shim/*/*.c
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
	rm -rf bin lib
