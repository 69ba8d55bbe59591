/* A driver with two devices that runs nothing. `seen` gets each launch's device, settings and first arguments. */

#include <stdint.h>

#include "cuda.h"

int64_t seen[64], count, current = -1, before, retained;

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current, current < 0 ? CUDA_ERROR_INVALID_CONTEXT : 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *to, CUdevice device) { return *to = (CUcontext)(intptr_t)device, !++retained; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return retained--, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return before = current, current = (intptr_t)context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return current = before, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char **text) { return *text = "too many threads", CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
  if (config->blockDimX > 1024)
    return CUDA_ERROR_INVALID_VALUE;
  int64_t launch[] = {
      current, (intptr_t)config->hStream, (intptr_t)kernel, config->gridDimX, config->blockDimX, config->sharedMemBytes,
      config->numAttrs, *(int64_t *)arguments[0], *(int64_t *)arguments[1], *(float *)arguments[2] * 100,
  };
  for (int i = 0; i < 10; i++)
    seen[count++] = launch[i];
  return CUDA_SUCCESS;
}
