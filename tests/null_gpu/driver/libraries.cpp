// cuBLAS, cuSOLVER and cuDNN. Their headers come only with gigabytes of libraries, so each function here declares its
// leading arguments itself, up to the last one that it reads.
#include "state.h"

struct LibraryHandle {
  void* stream = nullptr;
};

static int create_handle(LibraryHandle** handle) {
  *handle = new LibraryHandle;
  return 0;
}

// cuBLAS

constexpr int CUBLAS_STATUS_NOT_INITIALIZED = 1;
constexpr int CUBLAS_STATUS_EXECUTION_FAILED = 13;

static int multiply(void* stream, const char* name, double flops) {
  return enqueue(stream, name, matmul_seconds(stream, flops)) ? CUBLAS_STATUS_EXECUTION_FAILED : 0;
}

EXPORT int cublasCreate_v2(LibraryHandle** handle) {
  Lock lock;
  return refuse_while_capturing("cublasCreate") ? CUBLAS_STATUS_NOT_INITIALIZED : create_handle(handle);
}

EXPORT int cublasSetStream_v2(LibraryHandle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}

EXPORT int cublasGemmEx(LibraryHandle* handle, int, int, int m, int n, int k, void* /*alpha*/,
                        void* /*a*/, int, int a_stride,
                        void* /*b*/, int, int b_stride, void* /*beta*/,
                        void* /*c*/, int, int c_stride) {
  // The fastest kernels need rows that start on 16 bytes.
  if (a_stride % 8 || b_stride % 8 || c_stride % 8) {
    tally("unaligned gemm: " + std::to_string(m) + " " + std::to_string(n) + " " + std::to_string(k));
  }
  return multiply(handle->stream, "gemm", 2.0 * m * n * k);
}

EXPORT int cublasGemmStridedBatchedEx(LibraryHandle* handle, int, int, int m, int n, int k, void* /*alpha*/,
                                      void* /*a*/, int, int, long,
                                      void* /*b*/, int, int, long, void* /*beta*/,
                                      void* /*c*/, int, int, long, int batch) {
  return multiply(handle->stream, "bmm", 2.0 * m * n * k * batch);
}

// The clock's rate is that of 16 bits, so fp32 is not timed.
EXPORT int cublasSgemm_v2(LibraryHandle* handle) { return multiply(handle->stream, "sgemm", 0); }
EXPORT int cublasSgemmStridedBatched(LibraryHandle* handle) { return multiply(handle->stream, "sbmm", 0); }

// cuBLASLt

struct MatrixLayout {
  double rows;
  double columns;
};

EXPORT size_t cublasLtGetVersion() { return 130100; }
EXPORT int cublasLtCreate(LibraryHandle** handle) { return create_handle(handle); }

EXPORT int cublasLtMatrixLayoutCreate(MatrixLayout** layout, int, size_t rows, size_t columns) {
  *layout = new MatrixLayout{static_cast<double>(rows), static_cast<double>(columns)};
  return 0;
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                          int* algorithms_found) {
  *algorithms_found = 1;
  return 0;
}

EXPORT int cublasLtMatmul(void*, void*, void* /*alpha*/,
                          void*, MatrixLayout* a,
                          void*, MatrixLayout* /*b*/, void* /*beta*/,
                          void*, MatrixLayout* /*c*/,
                          void*, MatrixLayout* result, void*, void* /*workspace*/, size_t, void* stream) {
  return multiply(stream, "lt gemm", 2 * a->rows * a->columns * result->columns);
}

// cuSOLVER

EXPORT int cusolverDnXpotrf_bufferSize(void*, void*, int, long, int, void*, long, int, size_t* device_bytes,
                                       size_t* host_bytes) {
  *device_bytes = *host_bytes = 0;
  return 0;
}

// cuDNN

constexpr int CUDNN_STATUS_EXECUTION_FAILED = 5000;
constexpr int CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR = 5;
constexpr int CUDNN_TYPE_INT64 = 3;
constexpr int CUDNN_TYPE_BACKEND_DESCRIPTOR = 15;
constexpr int CUDNN_TYPE_INT32 = 23;

EXPORT size_t cudnnGetVersion() { return setting("NULL_CUDNN", 91900); }
EXPORT size_t cudnnGetCudartVersion() { return CUDA_VERSION; }

EXPORT int cudnnGetProperty(int which, int* value) {
  int version = cudnnGetVersion();
  int major_minor_patch[] = {version / 10000, version / 100 % 100, version % 100};
  *value = major_minor_patch[which];
  return 0;
}

EXPORT const char* cudnnGetErrorString(int) { return "null cuDNN"; }
EXPORT void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }
EXPORT int cudnnCreate(LibraryHandle** handle) { return create_handle(handle); }

EXPORT int cudnnSetStream(LibraryHandle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}

EXPORT int cudnnGetStream(LibraryHandle* handle, void** stream) {
  *stream = handle->stream;
  return 0;
}

EXPORT int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
  if (kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) tally("cudnn plans");
  *descriptor = new char;
  return 0;
}

// A list of descriptors has one entry, every integer is 0, and all other lists are empty.
EXPORT int cudnnBackendGetAttribute(void*, int, int type, long capacity, long* count, void* values) {
  if (count) *count = type == CUDNN_TYPE_BACKEND_DESCRIPTOR || type == CUDNN_TYPE_INT64;
  if (capacity && values && type == CUDNN_TYPE_INT64) *static_cast<int64_t*>(values) = 0;
  if (capacity && values && type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
  return 0;
}

EXPORT int cudnnBackendExecute(LibraryHandle* handle) {
  return enqueue(handle->stream, "cudnn") ? CUDNN_STATUS_EXECUTION_FAILED : 0;
}
