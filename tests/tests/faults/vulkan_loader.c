/* Stands in for libvulkan.so.1, and does what the variable STAND_IN says.
 *
 *   crash, hang   as it is first asked for anything
 *   watch         passes calls on to REAL_LOADER, and prints each submission and dispatch
 *   idle          the same, but drops the dispatches
 *   lose          passes calls on, but loses the device when it is given work that dispatches */

#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VK_ERROR_DEVICE_LOST (-4)

static void *(*device_function)(void *, const char *);
static int (*queue_submit)(void *, uint32_t, const void *, uint64_t);
static void (*cmd_dispatch)(void *, uint32_t, uint32_t, uint32_t);
static int has_dispatched;

static int is(const char *mode) { return !strcmp(getenv("STAND_IN"), mode); }

static int submit(void *queue, uint32_t count, const void *work, uint64_t fence) {
    if (is("lose")) return has_dispatched ? VK_ERROR_DEVICE_LOST : queue_submit(queue, count, work, fence);
    fprintf(stderr, "submission\n");
    return queue_submit(queue, count, work, fence);
}

static void dispatch(void *commands, uint32_t x, uint32_t y, uint32_t z) {
    has_dispatched = 1;
    if (!is("lose")) fprintf(stderr, "dispatch %u\n", x);
    if (!is("idle")) cmd_dispatch(commands, x, y, z);
}

static void *find_on_device(void *device, const char *name) {
    void *real = device_function(device, name);
    if (!strcmp(name, "vkQueueSubmit")) return queue_submit = real, submit;
    if (!strcmp(name, "vkCmdDispatch")) return cmd_dispatch = real, dispatch;
    return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    if (is("crash")) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
    while (is("hang")) pause();
    void *(*find)(void *, const char *) = dlsym(dlopen(REAL_LOADER, RTLD_NOW | RTLD_DEEPBIND), __func__);
    void *real = find(instance, name);
    if (!strcmp(name, "vkGetDeviceProcAddr")) return device_function = real, find_on_device;
    return real;
}
