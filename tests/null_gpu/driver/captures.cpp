// Stream capture and graphs, by our reading of the rules in the CUDA programming guide.
#include "state.h"

cudaError_t invalidate(Capture* capture, const std::string& what, cudaError_t error) {
  report_illegal(what + " in a capture");
  capture->invalidated = true;
  return fail(error);
}

// For the calls that CUDA deems unsafe on a capturing thread, unless that thread has relaxed its mode.
cudaError_t refuse_while_capturing(const char* call) {
  if (!host_thread.capture || host_thread.capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return invalidate(host_thread.capture, call);
}

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, host_thread.capture_mode);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock;
  static long last_id = 0;
  Capture* capture = new Capture;  // never freed: events may go on naming it
  capture->id = ++last_id;
  capture->streams[stream] = {};
  stream_of(stream).capture = capture;
  gpu().open_captures.insert(capture);
  if (mode != cudaStreamCaptureModeRelaxed) host_thread.capture = capture;
  return cudaSuccess;
}

// Whether the stream that began the capture has waited for the last node of every other.
static bool all_streams_joined(Capture* capture, void* origin) {
  for (auto& [stream, ancestors] : capture->streams) {
    if (ancestors[stream] > capture->streams[origin][stream]) return false;
  }
  return true;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t* graph) {
  Lock lock;
  Capture* capture = stream_of(origin).capture;
  if (!capture) return fail(cudaErrorIllegalState);

  cudaError_t error = cudaSuccess;
  if (capture->invalidated) {
    error = fail(cudaErrorStreamCaptureInvalidated);
  } else if (!all_streams_joined(capture, origin)) {
    error = invalidate(capture, "an unjoined stream", cudaErrorStreamCaptureUnjoined);
  }

  capture->seconds = free_at(origin);
  for (const auto& [stream, ancestors] : capture->streams) stream_of(stream).capture = nullptr;
  gpu().open_captures.erase(capture);
  host_thread.capture = nullptr;
  tally("captures");
  *graph = error ? nullptr : reinterpret_cast<cudaGraph_t>(capture);
  return error;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock;
  Capture* capture = stream_of(stream).capture;
  *status = cudaStreamCaptureStatusNone;
  if (capture) *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                            const cudaGraphEdgeData**, size_t* dependencies) {
  Lock lock;
  Capture* capture = stream_of(stream).capture;
  if (capture && id) *id = capture->id;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

// A graph's handle and its executable's both point to the capture.

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Capture*>(graph)->nodes;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                                 unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  tally("live graphs");
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  tally("live graphs", -1);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Lock lock;
  const Capture& graph = *reinterpret_cast<Capture*>(executable);
  tally("replays");
  tally("bytes sent", graph.bytes_sent);
  gpu().matmul_seconds += graph.matmul_seconds;
  occupy(stream, graph.seconds);
  stream_of(stream).replaying = true;
  return cudaSuccess;
}
