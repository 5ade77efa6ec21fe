// A stand-in for libcuda with one device, whose memory is the host's and whose kernels do nothing.
// The tests define VERSION and CAPABILITY, and START, which is the status of cuInit.
#include <stdlib.h>
#include <string.h>

#define MEMORY ((size_t)16 << 30)
#define PRIMARY ((void*)8)
#define IN_CONTEXT (current == PRIMARY ? 0 : 201)
#define SUCCEEDS(NAME) int NAME(void) { return 0; }
#define GIVES(NAME, TYPE, VALUE) int NAME(TYPE* out) { *out = VALUE; return 0; }

int cuInit(void) { return START; }
GIVES(cuDriverGetVersion, int, VERSION)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuFuncGetAttribute, int, 0)
GIVES(cuEventElapsedTime, float, 1)
GIVES(cuDevicePrimaryCtxRetain, void*, PRIMARY)
GIVES(cuStreamCreate, void*, out)
GIVES(cuEventCreate, void*, out)
GIVES(cuModuleLoadData, void*, out)
GIVES(cuModuleGetFunction, void*, out)
GIVES(cuGraphInstantiateWithFlags, void*, out)
SUCCEEDS(cuDeviceGetUuid_v2)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamBeginCapture_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamEndCapture)

// Once `good_launches` have been made, each gives `launch_status`.
int good_launches, launch_status, is_busy;
static _Thread_local void* current;

int cuCtxGetCurrent(void** out) { *out = current; return 0; }
int cuCtxSetCurrent(void* context) { current = context; return 0; }
int cuStreamSynchronize(void) { is_busy = 0; return IN_CONTEXT; }

int cuLaunchKernelEx(void) {
    if (launch_status && good_launches-- <= 0) return launch_status;
    is_busy = 1;
    return IN_CONTEXT;
}

int cuGetErrorString(int status, const char** text) {
    *text = status == 2 ? "out of memory" : "no CUDA-capable device is detected";
    return 0;
}

int cuDeviceGetName(char* name) {
    strcpy(name, "Stand-in");
    return 0;
}

int cuDeviceGetAttribute(int* value, int attribute) {
    enum { CORES = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
    *value = attribute == CORES          ? 132
             : attribute == MAJOR        ? CAPABILITY / 10
             : attribute == MINOR        ? CAPABILITY % 10
             : attribute == SHARED_BYTES ? 227 << 10
                                         : 0;
    return 0;
}

int cuMemGetInfo_v2(size_t* available, size_t* total) {
    *available = *total = MEMORY;
    return IN_CONTEXT;
}

int cuMemAlloc_v2(void** out, size_t len) { return len > MEMORY || posix_memalign(out, 256, len) ? 2 : 0; }
int cuMemHostAlloc(void** out, size_t len) { return cuMemAlloc_v2(out, len); }
int cuMemFree_v2(void* start) { free(start); return 0; }
int cuMemFreeHost(void* start) { free(start); return 0; }
int cuMemHostGetDevicePointer_v2(void** out, void* start) { *out = start; return 0; }
int cuMemcpyAsync(void* to, const void* from, size_t len) { memcpy(to, from, len); return IN_CONTEXT; }
int cuMemsetD8Async(void* to, unsigned char byte, size_t len) { memset(to, byte, len); return IN_CONTEXT; }
