/* Queues a plan's launches on an NVIDIA stream. ../_native.py describes the three arrays. */

#include <stdint.h>

#include "cuda.h"

typedef struct {
  CUfunction kernel;
  int64_t programs, threads, shared_bytes;
  int64_t early; /* it may start while the kernel before it ends */
  int64_t count;
  int64_t arguments[];
} Launch;

static CUresult queue(const int64_t *table, const int64_t *memories, const int64_t *addresses, CUstream stream) {
  CUresult status = CUDA_SUCCESS;
  for (const int64_t *at = table + 1; !status && at < table + table[0];) {
    const Launch *launch = (const Launch *)at;
    int64_t arguments[launch->count];
    void *pointers[launch->count];
    for (int64_t i = 0; i < launch->count; i++) {
      arguments[i] = launch->arguments[i] + addresses[memories[launch->arguments + i - table]];
      pointers[i] = &arguments[i];
    }
    CUlaunchAttribute early = {
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value.programmaticStreamSerializationAllowed = 1,
    };
    CUlaunchConfig config = {
        .gridDimX = launch->programs, .gridDimY = 1, .gridDimZ = 1,
        .blockDimX = launch->threads, .blockDimY = 1, .blockDimZ = 1,
        .sharedMemBytes = launch->shared_bytes,
        .hStream = stream,
        .attrs = &early, .numAttrs = launch->early,
    };
    status = cuLaunchKernelEx(&config, launch->kernel, pointers, 0);
    at = launch->arguments + launch->count;
  }
  return status;
}
/* Returns the driver's status for the first launch that fails. The thread may be on another device, or on none yet. */
int tritonark_run(const int64_t *table, const int64_t *memories, const int64_t *addresses, int ordinal,
                  CUstream stream) {
  CUdevice device, current;
  CUcontext context;
  CUresult status = cuDeviceGet(&device, ordinal);
  if (!status && !cuCtxGetDevice(&current) && current == device)
    return queue(table, memories, addresses, stream);
  if (status || (status = cuDevicePrimaryCtxRetain(&context, device)))
    return status;
  if (!(status = cuCtxPushCurrent(context))) {
    status = queue(table, memories, addresses, stream);
    cuCtxPopCurrent(&context);
  }
  cuDevicePrimaryCtxRelease(device);
  return status;
}
