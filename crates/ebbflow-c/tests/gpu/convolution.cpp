// cuDNN convolutions that share a workspace, against the same sums on the host.
#include <cudnn.h>
#include <ebbflow.hpp>

#include <algorithm>
#include <cmath>
#include <vector>

#include "../check.h"

constexpr int CHANNELS = 8, FILTERS = 8, EDGE = 3;

static std::vector<float> small_numbers(int count, int period) {
  std::vector<float> values(count);
  for (int i = 0; i < count; i++) values[i] = i % period - period / 2;
  return values;
}

// Returns the bytes of workspace that it used.
static size_t convolve(cudnnHandle_t cudnn, ebbflow::pool pool, ebbflow_workspace* workspace, cudaStream_t stream,
                       int side) {
  const int out = side - EDGE + 1;
  const auto image = small_numbers(CHANNELS * side * side, 7);
  const auto filter = small_numbers(FILTERS * CHANNELS * EDGE * EDGE, 5);
  ebbflow::buffer<float> x(pool, image.size(), stream), w(pool, filter.size(), stream);
  ebbflow::buffer<float> y(pool, FILTERS * out * out, stream);
  OK(ebbflow_upload(pool, x.data(), image.data(), x.size_bytes(), stream));
  OK(ebbflow_upload(pool, w.data(), filter.data(), w.size_bytes(), stream));

  cudnnTensorDescriptor_t x_shape, y_shape;
  cudnnFilterDescriptor_t w_shape;
  cudnnConvolutionDescriptor_t convolution;
  OK(cudnnCreateTensorDescriptor(&x_shape));
  OK(cudnnCreateTensorDescriptor(&y_shape));
  OK(cudnnCreateFilterDescriptor(&w_shape));
  OK(cudnnCreateConvolutionDescriptor(&convolution));
  OK(cudnnSetTensor4dDescriptor(x_shape, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, CHANNELS, side, side));
  OK(cudnnSetTensor4dDescriptor(y_shape, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, FILTERS, out, out));
  OK(cudnnSetFilter4dDescriptor(w_shape, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, FILTERS, CHANNELS, EDGE, EDGE));
  OK(cudnnSetConvolutionMathType(convolution, CUDNN_FMA_MATH));
  OK(cudnnSetConvolution2dDescriptor(convolution, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));

  const float one = 1, zero = 0;
  size_t needed = 0;
  uint64_t available;
  void* scratch;
  OK(ebbflow_workspace_available(workspace, &available));
  // Of the algorithms that fit, the one that needs the most.
  auto algorithm = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
  for (int number = 0; number < CUDNN_CONVOLUTION_FWD_ALGO_COUNT; number++) {
    const auto each = static_cast<cudnnConvolutionFwdAlgo_t>(number);
    size_t bytes = 0;
    if (cudnnGetConvolutionForwardWorkspaceSize(cudnn, x_shape, w_shape, convolution, y_shape, each, &bytes)) continue;
    if (bytes > needed && bytes <= available) {
      needed = bytes;
      algorithm = each;
    }
  }
  CHECK(needed > 0);
  OK(ebbflow_workspace_reserve(workspace, needed, &scratch));
  OK(cudnnConvolutionForward(cudnn, &one, x_shape, x.data(), w_shape, w.data(), convolution, algorithm, scratch, needed,
                             &zero, y_shape, y.data()));

  std::vector<float> result(y.size());
  OK(ebbflow_download(pool, result.data(), y.data(), y.size_bytes(), stream));
  OK(ebbflow_stream_synchronize(pool, stream));
  for (int at = 0; at < FILTERS * out * out; at++) {
    const int k = at / (out * out), row = at / out % out, column = at % out;
    float sum = 0;
    for (int tap = 0; tap < CHANNELS * EDGE * EDGE; tap++) {
      const int channel = tap / (EDGE * EDGE), down = tap / EDGE % EDGE, across = tap % EDGE;
      sum += filter[k * CHANNELS * EDGE * EDGE + tap] * image[(channel * side + row + down) * side + column + across];
    }
    CHECK(std::fabs(result[at] - sum) < 0.05);
  }
  printf("a %d x %d image used algorithm %d and a workspace of %zu bytes\n", side, side, algorithm, needed);
  return needed;
}

int main() {
  ebbflow::pool pool("cuda:0");
  ebbflow_workspace* workspace;
  cudnnHandle_t cudnn;
  cudaStream_t stream;
  OK(cudaStreamCreate(&stream));
  OK(cudnnCreate(&cudnn));
  OK(cudnnSetStream(cudnn, stream));
  OK(ebbflow_workspace_create(pool, stream, &workspace));
  size_t most = 0;
  for (int side : {32, 128, 64}) most = std::max(most, convolve(cudnn, pool, workspace, stream, side));
  CHECK(pool.stats().live_bytes == most);
  ebbflow_workspace_destroy(workspace);
  OK(cudnnDestroy(cudnn));
  return pool.stats().live_bytes != 0;
}
