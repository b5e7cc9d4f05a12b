// cuDNN's RNN. torch asks where each gate's weights lie in one flat buffer, and copies its own there. A pass is one
// launch that takes no time. As in libraries.cpp, each function declares its arguments up to the last that it reads.
#include "state.h"

struct RnnDescriptor {
  long gates = 1, directions = 1, itemsize = 4, input = 0, hidden = 0, projected = 0, layers = 1;

  long output() const { return projected ? projected : hidden; }
  long layer_input(long pseudo_layer) const { return pseudo_layer < directions ? input : directions * output(); }
  long gate_matrices(long pseudo_layer) const { return gates * hidden * (layer_input(pseudo_layer) + output()); }

  // All layers' matrices come first, and then their biases.
  long matrices_before(long pseudo_layer) const {
    long total = 0;
    for (long earlier = 0; earlier < pseudo_layer; earlier++) total += gate_matrices(earlier) + projected * hidden;
    return total;
  }
  long biases_before(long pseudo_layer) const {
    return matrices_before(layers * directions) + pseudo_layer * 2 * gates * hidden;
  }
};

struct RnnDataDescriptor {
  long tokens = 0;
};

struct TensorDescriptor {
  int elements = 0;  // only of what cudnnGetRNNWeightParams describes
};

template <typename Descriptor>
static int create_descriptor(Descriptor** descriptor) {
  *descriptor = new Descriptor;
  return 0;
}

template <typename Descriptor>
static int destroy_descriptor(Descriptor* descriptor) {
  delete descriptor;
  return 0;
}

EXPORT int cudnnCreateRNNDescriptor(RnnDescriptor** rnn) { return create_descriptor(rnn); }
EXPORT int cudnnDestroyRNNDescriptor(RnnDescriptor* rnn) { return destroy_descriptor(rnn); }
EXPORT int cudnnCreateRNNDataDescriptor(RnnDataDescriptor** data) { return create_descriptor(data); }
EXPORT int cudnnDestroyRNNDataDescriptor(RnnDataDescriptor* data) { return destroy_descriptor(data); }
EXPORT int cudnnCreateTensorDescriptor(TensorDescriptor** tensor) { return create_descriptor(tensor); }
EXPORT int cudnnDestroyTensorDescriptor(TensorDescriptor* tensor) { return destroy_descriptor(tensor); }

EXPORT int cudnnCreateDropoutDescriptor(void** dropout) {
  *dropout = nullptr;
  return 0;
}

EXPORT int cudnnDropoutGetStatesSize(void*, size_t* bytes) {
  *bytes = 1024;
  return 0;
}

EXPORT int cudnnSetRNNDescriptor_v8(RnnDescriptor* rnn, int, int cell, int, int bidirectional, int, int dtype, int, int,
                                    int input, int hidden, int projected, int layers) {
  constexpr int LSTM = 2, GRU = 3, FLOAT = 0, DOUBLE = 1;
  long gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1;
  long itemsize = dtype == DOUBLE ? 8 : dtype == FLOAT ? 4 : 2;
  *rnn = {gates, 1 + bidirectional, itemsize, input, hidden, projected == hidden ? 0 : projected, layers};
  return 0;
}

EXPORT int cudnnSetRNNDataDescriptor(RnnDataDescriptor* data, int, int, int length, int rows) {
  data->tokens = long(length) * rows;
  return 0;
}

EXPORT int cudnnGetRNNWeightSpaceSize(void*, RnnDescriptor* rnn, size_t* bytes) {
  *bytes = rnn->biases_before(rnn->layers * rnn->directions) * rnn->itemsize;
  return 0;
}

// `linear` counts the gates on the input, then those on the state, and then an LSTM's projection.
EXPORT int cudnnGetRNNWeightParams(void*, RnnDescriptor* rnn, int pseudo_layer, size_t, char* weights, int linear,
                                   TensorDescriptor* matrix, void** matrix_at, TensorDescriptor* bias, void** bias_at) {
  long on_input = rnn->hidden * rnn->layer_input(pseudo_layer), on_state = rnn->hidden * rnn->output();
  long before = std::min<long>(linear, rnn->gates) * on_input + std::max<long>(linear - rnn->gates, 0) * on_state;
  if (matrix) matrix->elements = linear < rnn->gates ? on_input : on_state;
  if (matrix_at) *matrix_at = weights + (rnn->matrices_before(pseudo_layer) + before) * rnn->itemsize;
  if (bias) bias->elements = rnn->hidden;
  if (bias_at) *bias_at = weights + (rnn->biases_before(pseudo_layer) + linear * rnn->hidden) * rnn->itemsize;
  return 0;
}

EXPORT int cudnnGetTensorNdDescriptor(TensorDescriptor* tensor, int, int*, int* axes, int* sizes) {
  *axes = 1;
  sizes[0] = tensor->elements;
  return 0;
}

// A guess: each gate's value and the state, for each token.
EXPORT int cudnnGetRNNTempSpaceSizes(void*, RnnDescriptor* rnn, int is_training, RnnDataDescriptor* data, size_t* work,
                                     size_t* reserve) {
  size_t bytes = data->tokens * (rnn->gates + 1) * rnn->hidden * rnn->directions * rnn->itemsize;
  if (work) *work = bytes;
  if (reserve) *reserve = is_training ? bytes * rnn->layers : 0;
  return 0;
}

static int run_rnn(LibraryHandle* handle) { return enqueue(handle->stream, "cudnn rnn") ? CUDNN_STATUS_EXECUTION_FAILED : 0; }

EXPORT int cudnnRNNForward(LibraryHandle* handle) { return run_rnn(handle); }
EXPORT int cudnnRNNBackwardData_v8(LibraryHandle* handle) { return run_rnn(handle); }
EXPORT int cudnnRNNBackwardWeights_v8(LibraryHandle* handle) { return run_rnn(handle); }
