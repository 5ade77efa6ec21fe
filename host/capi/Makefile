# Builds libopdock, and installs it with its headers and its pkg-config file.
#
#   make && make install PREFIX=$HOME/.local

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
CARGO ?= cargo
CARGO_TARGET_DIR ?= ../../target
LIBRARY ?= $(CARGO_TARGET_DIR)/release/libopdock_capi.so
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../../Cargo.toml | head -n 1)

.PHONY: build install uninstall

build:
	$(CARGO) build --release --package opdock-capi $(CARGO_FLAGS)

$(LIBRARY):
	$(MAKE) build

install: $(LIBRARY)
	@for folder in "$(PREFIX)" "$(LIBDIR)" "$(INCLUDEDIR)"; do case "$$folder" in /*) ;; \
		*) echo "$$folder is not an absolute path, which opdock.pc needs" >&2; exit 1;; esac; done
	install -d "$(DESTDIR)$(LIBDIR)/pkgconfig" "$(DESTDIR)$(INCLUDEDIR)"
	install -m 755 "$(LIBRARY)" "$(DESTDIR)$(LIBDIR)/libopdock.so.1"
	ln -sf libopdock.so.1 "$(DESTDIR)$(LIBDIR)/libopdock.so"
	install -m 644 include/opdock.h ../../abi/ffi/include/opdock_plugin.h "$(DESTDIR)$(INCLUDEDIR)"
	sed -e 's|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; s|@INCLUDEDIR@|$(INCLUDEDIR)|' \
		-e 's|@VERSION@|$(VERSION)|; /^[a-z]*=/s| |\\ |g' opdock.pc.in \
		>"$(DESTDIR)$(LIBDIR)/pkgconfig/opdock.pc"

uninstall:
	rm -f "$(DESTDIR)$(LIBDIR)/libopdock.so.1" "$(DESTDIR)$(LIBDIR)/libopdock.so" \
		"$(DESTDIR)$(LIBDIR)/pkgconfig/opdock.pc" \
		"$(DESTDIR)$(INCLUDEDIR)/opdock.h" "$(DESTDIR)$(INCLUDEDIR)/opdock_plugin.h"
