// Kernel launches, by the runtime (torch's own kernels) and by the driver (Triton's and NVRTC's).
#include <vector>

#include "h100.h"
#include "state.h"

// All device work passes through here: kernels, copies, library calls and collectives.
cudaError_t enqueue(void* stream, const std::string& name, double seconds) {
  Lock lock;
  tally("launches");
  tally("kernel: " + name);
  pay_for_launch(stream);
  occupy(stream, seconds);

  Capture* capture = stream_of(stream).capture;
  if (!capture) {
    // CUDA allows this, but the work runs once and is missing from every replay.
    if (host_thread.capture) report_illegal(name + " escaped a capture");
    return cudaSuccess;
  }
  if (capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  capture->nodes++;
  capture->streams[stream][stream]++;
  return cudaSuccess;
}

struct LaunchConfig {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

static cudaError_t launch(const void* kernel, const LaunchConfig& config) {
  Lock lock;
  const std::string& name = gpu().kernel_names[kernel];
  const auto& [grid, block, shared_bytes, stream] = config;
  bool is_empty = !grid.x || !grid.y || !grid.z;
  bool is_too_large = grid.y > h100::grid_y_and_z || grid.z > h100::grid_y_and_z ||
                      block.x * block.y * block.z > h100::threads_per_block ||
                      shared_bytes > h100::most_shared_bytes;
  if (is_empty || is_too_large) {
    report_illegal("the launch configuration of " + name);
    return fail(cudaErrorInvalidConfiguration);
  }
  return enqueue(stream, name);
}

// What nvcc's generated host code calls

static thread_local std::vector<LaunchConfig> pushed_configs;

EXPORT void** __cudaRegisterFatBinary(void*) { return new void*; }

EXPORT void __cudaRegisterFunction(void**, const char* kernel, char*, const char* mangled_name) {
  Lock lock;
  gpu().kernel_names[kernel] = std::string(mangled_name, strnlen(mangled_name, 150));
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed_configs.push_back({grid, block, shared_bytes, stream});
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  const LaunchConfig& config = pushed_configs.back();
  *grid = config.grid;
  *block = config.block;
  *shared_bytes = config.shared_bytes;
  *stream = config.stream;
  pushed_configs.pop_back();
  return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes,
                                      cudaStream_t stream) {
  return launch(kernel, {grid, block, shared_bytes, stream});
}

// The runtime

EXPORT cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes,
                                    cudaStream_t stream) {
  return launch(kernel, {grid, block, shared_bytes, stream});
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch(kernel, {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream});
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 10 * h100::major_capability;
  attributes->maxThreadsPerBlock = h100::threads_per_block;
  attributes->numRegs = 32;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                          unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// The driver

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) {
  tally("modules");
  if (host_thread.capture) tally("modules loaded in a capture");
  *module = reinterpret_cast<CUmodule>(new char);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  Lock lock;
  *kernel = reinterpret_cast<CUfunction>(new char);
  gpu().kernel_names[*kernel] = std::string("jit ") + name;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? h100::threads_per_block : 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                               unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                               CUstream stream, void**, void**) {
  LaunchConfig config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return static_cast<CUresult>(launch(kernel, config));
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  return cuLaunchKernel(kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, nullptr,
                        nullptr);
}

// A descriptor for the copy engine (TMA), within the limits that the driver's manual gives.
EXPORT CUresult cuTensorMapEncodeTiled(CUtensorMap* descriptor, CUtensorMapDataType, cuuint32_t rank, void* base,
                                       const cuuint64_t* shape, const cuuint64_t* byte_strides,
                                       const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                       CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  bool is_aligned = reinterpret_cast<size_t>(descriptor) % 64 == 0 && reinterpret_cast<size_t>(base) % 16 == 0;
  bool is_valid = is_aligned && is_on_device(base) && rank <= 5;
  for (unsigned axis = 0; axis < rank; axis++) {
    is_valid &= shape[axis] > 0 && shape[axis] <= 1ul << 32;
    is_valid &= box[axis] > 0 && box[axis] <= 256;
    if (axis + 1 < rank) is_valid &= byte_strides[axis] % 16 == 0 && byte_strides[axis] < 1ul << 40;
  }
  if (is_valid) return CUDA_SUCCESS;
  report_illegal("a tensor map");
  return CUDA_ERROR_INVALID_VALUE;
}

// NVRTC, with which torch compiles its rarer elementwise kernels. Any non-empty result will do.

EXPORT int nvrtcVersion(int* major, int* minor) {
  *major = CUDA_VERSION / 1000;
  *minor = 0;
  return 0;
}

EXPORT int nvrtcGetCUBINSize(void*, size_t* bytes) {
  *bytes = 8;
  return 0;
}

EXPORT int nvrtcGetPTXSize(void* program, size_t* bytes) { return nvrtcGetCUBINSize(program, bytes); }
