/* Preloaded, it makes the folder BAD_FOLDER what BAD_DISK says, even for root: "full", where each file
 * has room for 16 bytes, or "read-only". */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ROOM 16
#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static int is(const char *state, const char *path) {
    const char *folder = getenv("BAD_FOLDER");
    return !strcmp(getenv("BAD_DISK"), state) && !strncmp(path, folder, strlen(folder));
}

ssize_t write(int file, const void *data, size_t len) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && is("full", path)) {
        off_t room = ROOM - lseek(file, 0, SEEK_CUR);
        if (room <= 0) return errno = ENOSPC, -1;
        if (len > (size_t)room) len = (size_t)room;
    }
    return REAL(write)(file, data, len);
}

int mkdir(const char *path, mode_t mode) {
    if (is("read-only", path)) return errno = access(path, F_OK) ? EROFS : EEXIST, -1;
    return REAL(mkdir)(path, mode);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    if ((flags & O_ACCMODE) != O_RDONLY && is("read-only", path)) return errno = EROFS, -1;
    return REAL(open64)(path, flags, mode);
}
