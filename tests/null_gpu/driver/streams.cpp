// Streams and events: who waits for whom.
#include "state.h"

static Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }
static bool is_being_captured(const Event& event) { return gpu().open_captures.count(event.capture); }

static void wait_for(Stream& stream) {
  stream.replaying = false;
  host_waits_until(stream.free_at);
}

void wait_for_all_streams() {
  for (auto& [handle, stream] : gpu().streams) wait_for(stream);
}

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(new char);  // only an identity
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock;
  Capture* capture = stream_of(stream).capture;
  return capture ? invalidate(capture, "cudaStreamQuery") : cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock;
  Stream& stream = stream_of(handle);
  tally("syncs");
  wait_for(stream);
  return stream.capture ? invalidate(stream.capture, "cudaStreamSynchronize") : cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  tally("syncs");
  wait_for_all_streams();
  if (gpu().open_captures.empty()) return cudaSuccess;
  return invalidate(*gpu().open_captures.begin(), "cudaDeviceSynchronize");
}

// Events

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

EXPORT cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  Lock lock;
  Capture* capture = stream_of(stream).capture;
  if (capture && capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  Event& event = event_of(handle);
  event.recorded = true;
  event.time = free_at(stream);
  event.capture = capture;
  event.ancestors = capture ? capture->streams[stream] : Ancestors();
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Lock lock;
  Event& event = event_of(handle);
  if (is_being_captured(event)) {
    return invalidate(event.capture, "a query of a captured event", cudaErrorCapturedEvent);
  }
  return refuse_while_capturing("cudaEventQuery");
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  Lock lock;
  tally("event syncs");
  host_waits_until(event_of(handle).time);
  return cudaEventQuery(handle);
}

// Never 0, by which callers would divide.
EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

// A stream that waits for a captured event joins that capture.
EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Lock lock;
  Event& event = event_of(handle);
  Capture*& capture = stream_of(stream).capture;
  if (is_being_captured(event)) {
    if (is_default_stream(stream)) {
      return invalidate(event.capture, "a wait by the default stream", cudaErrorStreamCaptureImplicit);
    }
    capture = event.capture;
    Ancestors& ancestors = capture->streams[stream];
    for (const auto& [other, nodes] : event.ancestors) ancestors[other] = std::max(ancestors[other], nodes);
  } else if (capture && event.recorded) {
    return invalidate(capture, "a wait for uncaptured work", cudaErrorStreamCaptureIsolation);
  }
  free_at(stream) = std::max(free_at(stream), event.time);
  return cudaSuccess;
}
