// The simulated clock. The host, each stream and each communicator have a time at which they are next free.
//
// - A matrix multiplication takes its FLOPs at NULL_TFLOPS, which stands in for all compute. Other kernels and
//   copies take no time.
// - A collective takes its bytes at NULL_LINK_GBS (nccl.cpp).
// - A launch costs the host NULL_LAUNCH_US, and no work starts before the host has launched it.
// - Captured work is timed once, on the capture's own timeline, and takes that long at each replay.
#include "state.h"

double& free_at(void* stream) {
  Stream& state = stream_of(stream);
  return state.capture ? state.capture->free_at[stream] : state.free_at;
}

// Also adds them to the total from which the idle share follows.
double matmul_seconds(void* stream, double flops) {
  Lock lock;
  double seconds = flops / (setting("NULL_TFLOPS", 480) * 1e12);
  Capture* capture = stream_of(stream).capture;
  (capture ? capture->matmul_seconds : gpu().matmul_seconds) += seconds;
  return seconds;
}

void pay_for_launch(void* stream) {
  if (!stream_of(stream).capture) gpu().host_time += setting("NULL_LAUNCH_US", 0) / 1e6;
}

void occupy(void* stream, double seconds) {
  double launched_at = stream_of(stream).capture ? 0 : gpu().host_time;
  double& end = free_at(stream);
  end = std::max(end, launched_at) + seconds;
}

void host_waits_until(double time) { gpu().host_time = std::max(gpu().host_time, time); }

// When the default stream's work ends.
EXPORT double null_seconds() {
  Lock lock;
  return stream_of(nullptr).free_at;
}

EXPORT double null_matmul_seconds() {
  Lock lock;
  return gpu().matmul_seconds;
}

// For Triton's multiplications, whose size the driver cannot see.
EXPORT void null_add_matmul(void* stream, double flops) {
  Lock lock;
  occupy(stream, matmul_seconds(stream, flops));
}
