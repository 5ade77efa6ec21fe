CFLAGS ?= -O2 -Wall -Wextra -pedantic

# The header lies beside plugin.c, or else where opdock's repository keeps it.
vpath opdock_plugin.h ../../abi/ffi/include

libtemplate.so: plugin.c opdock_plugin.h
	$(CC) -std=c99 -shared -fPIC -fvisibility=hidden -I$(dir $(word 2,$^)) \
		$(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ plugin.c $(LDLIBS)

.PHONY: clean
clean:
	rm -f libtemplate.so
