// cuBLAS, which counts FLOPs, and as much of cuDNN as a convolution needs.
// Their headers are not included, so a function names only its arguments up to the last one that it reads.
#include <cstring>

#include "device.h"

namespace {

int count_product(long m, long n, long k, long batch) {
  nullgpu_launches++;
  nullgpu_flops += 2 * m * n * k * batch;
  trace("matmul %ld %ld %ld batch=%ld\n", m, n, k, batch);
  return 0;
}

int create(void** handle) { return answer(handle, new_handle()); }

struct Layout {
  long rows, columns, batch;
};

// cuDNN's description of an algorithm. All zeros is the first algorithm, with success and no workspace.
int offer_one_algorithm(int* count, void* results) {
  *count = 1;
  memset(results, 0, 48);
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** handle) { return create(handle); }
int cublasGetMathMode(void*, int* mode) { return answer(mode, 0); }
int cublasGetPointerMode_v2(void*, int* mode) { return answer(mode, 0); }
int cublasGemmEx(void*, int, int, int m, int n, int k) { return count_product(m, n, k, 1); }
int cublasSgemm_v2(void*, int, int, int m, int n, int k) { return count_product(m, n, k, 1); }
int cublasSgemmEx(void*, int, int, int m, int n, int k) { return count_product(m, n, k, 1); }

int cublasSgemmStridedBatched(void*, int, int, int m, int n, int k, void*, void*, int, long, void*, int, long, void*,
                              void*, int, long, int batch) {
  return count_product(m, n, k, batch);
}

int cublasGemmStridedBatchedEx(void*, int, int, int m, int n, int k, void*, void*, int, int, long, void*, int, int,
                               long, void*, void*, int, int, long, int batch) {
  return count_product(m, n, k, batch);
}

size_t cublasLtGetVersion() { return 130101; }
int cublasLtCreate(void** handle) { return create(handle); }
int cublasLtMatmulDescCreate(void** handle) { return create(handle); }
int cublasLtMatmulPreferenceCreate(void** handle) { return create(handle); }

int cublasLtMatrixLayoutCreate(Layout** layout, int, long rows, long columns) {
  *layout = new Layout{rows, columns, 1};
  return 0;
}

int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const int* value) {
  const int BATCH_COUNT = 5;
  if (attribute == BATCH_COUNT) layout->batch = *value;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* count) {
  memset(results, 0, 96);
  *count = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, Layout* a, void*, Layout*, void*, void*, void*, void*, Layout* d) {
  return count_product(d->rows, d->columns, d->rows ? a->rows * a->columns / d->rows : 0, d->batch);
}

int cudnnCreate(void** handle) { return create(handle); }

int cudnnGetConvolutionForwardAlgorithm_v7(void*, void*, void*, void*, void*, int, int* count, void* results) {
  return offer_one_algorithm(count, results);
}

int cudnnGetConvolutionBackwardDataAlgorithm_v7(void*, void*, void*, void*, void*, int, int* count, void* results) {
  return offer_one_algorithm(count, results);
}

int cudnnGetConvolutionBackwardFilterAlgorithm_v7(void*, void*, void*, void*, void*, int, int* count, void* results) {
  return offer_one_algorithm(count, results);
}

}  // extern "C"
