// NCCL moves nothing and waits for no peer. It counts each call, and times it on the clock.
#include "state.h"

struct Communicator {
  long id;
  int size;
  int rank;
  double free_at = 0;  // it serves one call at a time
};

struct UniqueId {
  char bytes[128];
};

constexpr int ncclUnhandledCudaError = 1;
constexpr int no_peer = -1;
constexpr double collective_latency = 15e-6;
// By ncclDataType_t: two each of 8-, 32- and 64-bit integers, fp16, fp32, fp64, bf16, and two of fp8.
constexpr int element_bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

// The share of the whole buffer that this rank sends, as in a ring.
static double share_sent(const std::string& kind, int peer, const Communicator& communicator) {
  if (kind == "recv") return 0;
  if (kind == "send") return peer != communicator.rank;
  if (kind == "broadcast") return 1;
  double passes = kind == "all_reduce" ? 2 : 1;
  return passes * (communicator.size - 1) / communicator.size;
}

// A line for each call, in the file whose name is NULL_NCCL_LOG followed by the rank.
static void log_call(const std::string& kind, size_t bytes, int peer, const Communicator& communicator,
                     bool captured) {
  const char* prefix = getenv("NULL_NCCL_LOG");
  if (!prefix) return;
  std::string path = prefix + std::to_string(static_cast<int>(setting("RANK", 0)));
  FILE* file = fopen(path.c_str(), "a");
  if (!file) return perror(path.c_str());
  fprintf(file, "%s comm%ld size=%d bytes=%zu peer=%d captured=%d launch=%ld\n", kind.c_str(), communicator.id,
          communicator.size, bytes, peer, captured, gpu().counters["launches"]);
  fclose(file);
}

// `elements` is the size of the whole buffer: an all-gather's output, or a reduce-scatter's input.
static int communicate(const std::string& kind, size_t elements, int type, int peer, Communicator* communicator,
                       void* stream) {
  Lock lock;
  Capture* capture = stream_of(stream).capture;
  size_t bytes = elements * element_bytes[type];
  long bytes_sent = bytes * share_sent(kind, peer, *communicator);
  log_call(kind, bytes, peer, *communicator, capture);
  tally(capture ? "captured collectives" : "eager collectives");
  if (capture) {
    capture->bytes_sent += bytes_sent;
  } else {
    tally("bytes sent", bytes_sent);
  }

  double seconds = bytes_sent / (setting("NULL_LINK_GBS", 360) * 1e9);
  if (kind != "send" && kind != "recv") seconds += collective_latency;
  double& communicator_free_at = capture ? capture->free_at[communicator] : communicator->free_at;
  free_at(stream) = std::max(free_at(stream), communicator_free_at);
  cudaError_t error = enqueue(stream, "nccl " + kind, seconds);
  communicator_free_at = free_at(stream);
  return error ? ncclUnhandledCudaError : 0;
}

EXPORT int ncclAllReduce(void*, void*, size_t count, int type, int, Communicator* communicator, void* stream) {
  return communicate("all_reduce", count, type, no_peer, communicator, stream);
}

EXPORT int ncclReduceScatter(void*, void*, size_t count, int type, int, Communicator* communicator, void* stream) {
  return communicate("reduce_scatter", count * communicator->size, type, no_peer, communicator, stream);
}

EXPORT int ncclAllGather(void*, void*, size_t count, int type, Communicator* communicator, void* stream) {
  return communicate("all_gather", count * communicator->size, type, no_peer, communicator, stream);
}

EXPORT int ncclAlltoAll(void*, void*, size_t count, int type, Communicator* communicator, void* stream) {
  return communicate("all_to_all", count * communicator->size, type, no_peer, communicator, stream);
}

EXPORT int ncclBcast(void*, size_t count, int type, int root, Communicator* communicator, void* stream) {
  return communicate("broadcast", count, type, root, communicator, stream);
}

EXPORT int ncclBroadcast(void*, void*, size_t count, int type, int root, Communicator* communicator, void* stream) {
  return communicate("broadcast", count, type, root, communicator, stream);
}

EXPORT int ncclSend(void*, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  return communicate("send", count, type, peer, communicator, stream);
}

EXPORT int ncclRecv(void*, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  return communicate("recv", count, type, peer, communicator, stream);
}

// Communicators

EXPORT int ncclGetVersion(int* version) {
  *version = setting("NULL_NCCL", 22809);
  return 0;
}

EXPORT int ncclGetUniqueId(UniqueId* id) {
  memset(id, 1, sizeof *id);
  return 0;
}

EXPORT int ncclCommInitRankConfig(Communicator** communicator, int size, UniqueId, int rank, void*) {
  Lock lock;
  static long next_id = 0;
  if (refuse_while_capturing("ncclCommInit")) return ncclUnhandledCudaError;
  tally("communicators");
  *communicator = new Communicator{next_id++, size, rank};
  return 0;
}

EXPORT int ncclCommGetAsyncError(Communicator*, int* error) {
  *error = 0;
  return 0;
}

EXPORT int ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->size;
  return 0;
}

EXPORT int ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return 0;
}

EXPORT const char* ncclGetErrorString(int) { return "null NCCL"; }
EXPORT const char* ncclGetLastError(void*) { return ""; }
