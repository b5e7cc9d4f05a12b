// Device memory is only address space: it costs no RAM, and faults if the host touches it.
#include <sys/mman.h>

#include "h100.h"
#include "state.h"

constexpr size_t page_bytes = 2 << 20;
constexpr size_t largest_filled_read = 1 << 20;

size_t total_bytes() { return setting("NULL_GIB", h100::usable_gib) * (1 << 30); }

static bool contains(const Ranges& ranges, const void* pointer) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return false;
  auto [start, bytes] = *std::prev(after);
  return address < start + bytes;
}

bool is_on_device(const void* pointer) {
  Lock lock;
  return contains(gpu().allocated, pointer) || contains(gpu().reserved, pointer);
}

// Aligned to the GPU's pages.
static char* map_range(Ranges& ranges, size_t bytes, int protection) {
  void* mapped = mmap(nullptr, bytes + page_bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    perror("[null GPU] no address space is left");
    abort();
  }
  size_t pages = (reinterpret_cast<size_t>(mapped) + page_bytes - 1) / page_bytes;
  char* start = reinterpret_cast<char*>(pages * page_bytes);
  ranges[start] = bytes;
  return start;
}

// Returns its size.
static size_t unmap_range(Ranges& ranges, void* start) {
  size_t bytes = ranges[static_cast<char*>(start)];
  ranges.erase(static_cast<char*>(start));
  munmap(start, bytes);
  return bytes;
}

static bool take_memory(size_t bytes) {
  if (gpu().used_bytes + bytes > total_bytes()) return false;
  gpu().used_bytes += bytes;
  gpu().peak_bytes = std::max(gpu().peak_bytes, gpu().used_bytes);
  return true;
}

EXPORT cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  Lock lock;
  if (cudaError_t error = refuse_while_capturing("cudaMalloc")) return error;
  if (!take_memory(bytes)) return fail(cudaErrorMemoryAllocation);
  tally("cudaMalloc");
  *pointer = map_range(gpu().allocated, bytes, PROT_NONE);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFree(void* pointer) {
  Lock lock;
  if (!pointer) return cudaSuccess;
  if (cudaError_t error = refuse_while_capturing("cudaFree")) return error;
  wait_for_all_streams();
  tally("cudaFree");
  gpu().used_bytes -= unmap_range(gpu().allocated, pointer);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_bytes();
  *free = *total - std::min(*total, gpu().used_bytes);
  return cudaSuccess;
}

// Pinned host memory

EXPORT cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  Lock lock;
  if (cudaError_t error = refuse_while_capturing("cudaHostAlloc")) return error;
  tally("cudaHostAlloc");
  tally("pinned bytes", bytes);
  *pointer = map_range(gpu().pinned, bytes, PROT_READ | PROT_WRITE);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFreeHost(void* pointer) {
  Lock lock;
  unmap_range(gpu().pinned, pointer);
  return cudaSuccess;
}

// Pins memory that the caller has mapped.
EXPORT cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  Lock lock;
  if (cudaError_t error = refuse_while_capturing("cudaHostRegister")) return error;
  if (contains(gpu().pinned, pointer)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  tally("pinned bytes", bytes);
  gpu().pinned[static_cast<char*>(pointer)] = bytes;
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostUnregister(void* pointer) {
  Lock lock;
  if (cudaError_t error = refuse_while_capturing("cudaHostUnregister")) return error;
  return gpu().pinned.erase(static_cast<char*>(pointer)) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

// Where a pointer lies

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock;
  *attributes = {};
  attributes->device = host_thread.device;
  attributes->type = cudaMemoryTypeUnregistered;
  if (contains(gpu().pinned, pointer)) attributes->type = cudaMemoryTypeHost;
  if (is_on_device(pointer)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

// Triton asks for the device address of each tensor argument.
EXPORT CUresult cuPointerGetAttribute(void* device_address, CUpointer_attribute, CUdeviceptr pointer) {
  if (pointer && !is_on_device(reinterpret_cast<void*>(pointer))) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(device_address) = pointer;
  return CUDA_SUCCESS;
}

// Virtual memory management, on which torch builds expandable segments

EXPORT CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                              CUmemAllocationGranularity_flags) {
  *bytes = page_bytes;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  Lock lock;
  *start = reinterpret_cast<CUdeviceptr>(map_range(gpu().reserved, bytes, PROT_NONE));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  Lock lock;
  unmap_range(gpu().reserved, reinterpret_cast<void*>(start));
  return CUDA_SUCCESS;
}

// The handle points to the allocation's size.
EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                            unsigned long long) {
  Lock lock;
  if (!take_memory(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  tally("cuMemCreate");
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new size_t(bytes));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock lock;
  size_t* bytes = reinterpret_cast<size_t*>(handle);
  gpu().used_bytes -= *bytes;
  delete bytes;
  return CUDA_SUCCESS;
}

// Unlike cudaFree, this waits for nothing.
EXPORT CUresult cuMemUnmap(CUdeviceptr, size_t bytes) {
  Lock lock;
  tally("cuMemUnmap");
  for (const auto& [handle, stream] : gpu().streams) {
    if (stream.replaying) tally("bytes unmapped under a running graph", bytes);
  }
  return CUDA_SUCCESS;
}

// Copies

EXPORT cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  Lock lock;
  bool to_host = !is_on_device(target);
  bool from_host = !is_on_device(source);
  Capture* capture = stream_of(stream).capture;
  if (capture && (to_host || from_host)) {
    if (!contains(gpu().pinned, from_host ? source : target)) {
      return invalidate(capture, "a copy with pageable memory");
    }
    tally("captured copies with pinned memory");
  }
  if (from_host) tally("bytes from host", bytes);
  if (to_host) {
    tally("bytes to host", bytes);
    // Every number reads as 0, and a lone bool as true. A large target stays untouched, and so costs no RAM.
    if (bytes <= largest_filled_read) memset(target, bytes == 1, bytes);
  }
  return enqueue(stream, to_host ? "copy to host" : from_host ? "copy from host" : "copy");
}

EXPORT cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return enqueue(stream, "memset"); }
