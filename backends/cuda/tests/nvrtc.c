// A stand-in for NVRTC 13.0, which compiles anything to one byte.
#include <stddef.h>

#define SUCCEEDS(NAME) int NAME(void) { return 0; }

int nvrtcVersion(int* major, int* minor) { *major = 13, *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 1; return 0; }
int nvrtcGetSupportedArchs(int* architectures) { *architectures = CAPABILITY; return 0; }
int nvrtcGetCUBINSize(void* program, size_t* len) { *len = 1; return 0; }
SUCCEEDS(nvrtcCompileProgram)
SUCCEEDS(nvrtcCreateProgram)
SUCCEEDS(nvrtcDestroyProgram)
SUCCEEDS(nvrtcGetCUBIN)
SUCCEEDS(nvrtcGetProgramLog)
SUCCEEDS(nvrtcGetProgramLogSize)
