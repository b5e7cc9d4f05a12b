// The books of a GPU that computes nothing: its memory, streams, events, captures, counters and clock.
//
// Each entry point of CUDA, cuBLAS, cuDNN and NCCL that matters is defined in a file of this folder. install.py
// gives every other one a body that returns success.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

// For each stream, how many of its captured nodes are known to come earlier: a vector clock.
using Ancestors = std::map<void*, long>;
// Address ranges: the size of each, by its start.
using Ranges = std::map<char*, size_t>;

// A capture under way, and afterwards its graph. Its times are seconds since the start of a replay.
struct Capture {
  long id = 0;
  bool invalidated = false;
  long nodes = 0;
  std::map<void*, Ancestors> streams;  // all that have joined it
  std::map<void*, double> free_at;     // of each stream and communicator
  double seconds = 0;                  // what one replay takes, multiplies and sends
  double matmul_seconds = 0;
  long bytes_sent = 0;
};

struct Stream {
  Capture* capture = nullptr;
  double free_at = 0;      // when its queued work ends
  bool replaying = false;  // a graph was launched on it, and the host has not waited since
};

struct Event {
  bool recorded = false;
  double time = 0;
  Capture* capture = nullptr;
  Ancestors ancestors;
};

struct Gpu {
  std::recursive_mutex mutex;
  std::map<void*, Stream> streams;
  std::set<Capture*> open_captures;
  std::map<const void*, std::string> kernel_names;
  std::map<std::string, long> counters;

  Ranges allocated;  // by cudaMalloc
  Ranges reserved;   // for expandable segments
  Ranges pinned;     // on the host
  size_t used_bytes = 0;
  size_t peak_bytes = 0;

  double host_time = 0;
  double matmul_seconds = 0;
};

// Never destroyed, since torch goes on calling CUDA while the process exits.
inline Gpu& gpu() {
  static Gpu* instance = new Gpu;
  return *instance;
}

struct Lock {
  std::lock_guard<std::recursive_mutex> guard{gpu().mutex};
};

// What CUDA keeps for each host thread.
struct HostThread {
  int device = 0;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  Capture* capture = nullptr;  // one that this thread began, in a mode that forbids unsafe calls
  cudaError_t last_error = cudaSuccess;
};

inline thread_local HostThread host_thread;

// Read at each use, so that a test can change one halfway.
inline double setting(const char* variable, double otherwise) {
  const char* text = getenv(variable);
  return text ? atof(text) : otherwise;
}

inline void tally(const std::string& counter, long amount = 1) {
  Lock lock;
  gpu().counters[counter] += amount;
}

inline cudaError_t fail(cudaError_t error) { return host_thread.last_error = error; }

inline void report_illegal(const std::string& what) {
  fprintf(stderr, "[null GPU] illegal: %s\n", what.c_str());
  tally("illegal");
  tally("illegal: " + what);
}

// The handles 0, 1 and 2 all name a default stream.
inline bool is_default_stream(void* handle) { return reinterpret_cast<size_t>(handle) <= 2; }
inline Stream& stream_of(void* handle) { return gpu().streams[is_default_stream(handle) ? nullptr : handle]; }

// captures.cpp
cudaError_t invalidate(Capture* capture, const std::string& what,
                       cudaError_t error = cudaErrorStreamCaptureUnsupported);
cudaError_t refuse_while_capturing(const char* call);

// clock.cpp
double& free_at(void* stream);
double matmul_seconds(void* stream, double flops);
void pay_for_launch(void* stream);
void occupy(void* stream, double seconds);
void host_waits_until(double time);

// launches.cpp
cudaError_t enqueue(void* stream, const std::string& name, double seconds = 0);

// memory.cpp
size_t total_bytes();
bool is_on_device(const void* pointer);

// streams.cpp
void wait_for_all_streams();
