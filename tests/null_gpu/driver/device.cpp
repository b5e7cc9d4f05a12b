// The card, which describes itself as an H100; versions; errors; and the lookup of entry points.
#include <dlfcn.h>

#include "h100.h"
#include "state.h"

static int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return h100::threads_per_block;
    case cudaDevAttrMaxBlockDimZ: return h100::block_z;
    case cudaDevAttrMaxGridDimX: return h100::grid_x;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return h100::grid_y_and_z;
    case cudaDevAttrWarpSize: return h100::warp_size;
    case cudaDevAttrMultiProcessorCount: return h100::multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return h100::threads_per_multiprocessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return h100::blocks_per_multiprocessor;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return h100::registers;
    case cudaDevAttrMaxSharedMemoryPerBlock: return h100::default_shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return h100::most_shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return h100::shared_bytes_per_multiprocessor;
    case cudaDevAttrL2CacheSize: return h100::l2_bytes;
    case cudaDevAttrComputeCapabilityMajor: return h100::major_capability;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: return 0;
    default: return 1;  // most of the others ask whether a feature is there
  }
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = device_attribute(attribute);  // the driver and the runtime number them alike
  return CUDA_SUCCESS;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "NVIDIA H100 80GB HBM3");
  properties->major = h100::major_capability;
  properties->totalGlobalMem = total_bytes();
  properties->warpSize = h100::warp_size;
  properties->multiProcessorCount = h100::multiprocessors;
  properties->maxThreadsPerBlock = h100::threads_per_block;
  properties->maxThreadsDim[0] = properties->maxThreadsDim[1] = h100::threads_per_block;
  properties->maxThreadsDim[2] = h100::block_z;
  properties->maxGridSize[0] = h100::grid_x;
  properties->maxGridSize[1] = properties->maxGridSize[2] = h100::grid_y_and_z;
  properties->maxThreadsPerMultiProcessor = h100::threads_per_multiprocessor;
  properties->maxBlocksPerMultiProcessor = h100::blocks_per_multiprocessor;
  properties->sharedMemPerBlock = h100::default_shared_bytes;
  properties->sharedMemPerBlockOptin = h100::most_shared_bytes;
  properties->sharedMemPerMultiprocessor = h100::shared_bytes_per_multiprocessor;
  properties->regsPerBlock = properties->regsPerMultiprocessor = h100::registers;
  properties->l2CacheSize = h100::l2_bytes;
  return cudaSuccess;
}

// A process may see several devices, but they share one set of books: it should use only one.
EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  *count = setting("NULL_GPUS", 1);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDevice(int* device) {
  *device = host_thread.device;
  return cudaSuccess;
}

EXPORT cudaError_t cudaSetDevice(int device) {
  host_thread.device = device;
  return cudaSuccess;
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&gpu());  // anything but null
  return CUDA_SUCCESS;
}

EXPORT cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

// Errors

EXPORT cudaError_t cudaPeekAtLastError() { return host_thread.last_error; }

EXPORT cudaError_t cudaGetLastError() {
  cudaError_t error = host_thread.last_error;
  host_thread.last_error = cudaSuccess;
  return error;
}

EXPORT const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  static thread_local char text[32];
  snprintf(text, sizeof text, "null GPU error %d", error);
  return text;
}

EXPORT const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

// torch looks up the driver's functions by name.

static int succeed() { return 0; }

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                           cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION, flags, result);
}
