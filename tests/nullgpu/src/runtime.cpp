// The CUDA runtime (libcudart), which torch's own kernels and its allocator call.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "device.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// What the <<<...>>> syntax pushes before a launch.
thread_local struct {
  dim3 grid, block;
  size_t shared_memory;
  void* stream;
} pushed;

cudaStream_t capturing_stream;
unsigned long long captures;

cudaError_t launch_kernel(const void* kernel, dim3 grid, dim3 block, size_t shared_memory) {
  if (launch(kernel, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared_memory)) return cudaSuccess;
  return last_error = cudaErrorInvalidConfiguration;
}

cudaError_t wait_for(const char* what) {
  count_wait(what);
  return cudaSuccess;
}

int succeed() { return 0; }

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, card_count()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer(value, device_attribute(attribute));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, card().name);
  p.uuid.bytes[0] = device + 1;
  p.pciBusID = device;
  p.totalGlobalMem = card().memory;
  p.major = card().major;
  p.minor = card().minor;
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  p.warpSize = device_attribute(cudaDevAttrWarpSize);
  p.multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  p.maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.regsPerBlock = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  p.regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  p.l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  p.unifiedAddressing = p.cooperativeLaunch = 1;
  return cudaSuccess;
}

// Errors

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorNullGpu"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument (null GPU)";
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (!charge_device_memory(bytes)) return last_error = cudaErrorMemoryAllocation;
  return answer(pointer, reserve_device_addresses(bytes));
}

cudaError_t cudaFree(void* pointer) {
  refund_device_memory(release_device_addresses(pointer));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = card().memory;
  return answer(free, free_device_memory());
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return answer(pointer, allocate_pinned(bytes)); }
cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }

cudaError_t cudaFreeHost(void* pointer) {
  free_pinned(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->device = current_device;
  if (is_on_device(pointer)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  bool to_host = !is_on_device(to), from_host = !is_on_device(from);
  bool pinned = is_pinned(to_host ? to : from);
  // Large pinned buffers start as zeros. Leaving them untouched keeps a large model's state out of the host's memory.
  if (to_host && (!pinned || bytes <= 1 << 20)) memset(to, 0, bytes);
  if ((to_host || from_host) && !pinned) nullgpu_pageable_copies++;
  trace("copy %s %zu\n", to_host ? "to_host" : from_host ? "to_device" : "on_device", bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  count_wait("copy");
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

// Streams and events

cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for("stream"); }
cudaError_t cudaDeviceSynchronize() { return wait_for("device"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for("event"); }

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return answer(stream, new_handle()); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return answer(event, new_handle()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

// Inductor repeats a kernel until a time budget is spent, so a long answer keeps its autotuning short.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 25); }

// CUDA graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  captures++;
  return answer(&capturing_stream, stream);
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing_stream = nullptr;
  return answer(graph, new_handle());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  bool active = stream && stream == capturing_stream;
  return answer(status, active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (id) *id = captures;
  if (graph) *graph = (cudaGraph_t)&captures;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  return answer(graph, new_handle());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  return answer(graph, new_handle());
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  nullgpu_launches++;
  trace("graph\n");
  return cudaSuccess;
}

// Kernels

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  // torch has no code for 8.9, so such a card runs that for 8.6. CUB refuses a version that was not compiled.
  int capability = card().major * 10 + card().minor;
  attributes->ptxVersion = attributes->binaryVersion = capability == 89 ? 86 : capability;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return answer(&attributes->maxDynamicSharedSizeBytes, card().shared_memory_per_block);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return answer(blocks, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

void** __cudaRegisterFatBinary(void*) { return static_cast<void**>(new_handle()); }
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) { name_kernel(kernel, name); }
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { return answer(handle, kernel); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void* stream) {
  pushed = {grid, block, shared_memory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_memory = pushed.shared_memory;
  return answer(stream, pushed.stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_memory, void*) {
  return launch_kernel(kernel, grid, block, shared_memory);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_memory, cudaStream_t) {
  return launch_kernel(kernel, grid, block, shared_memory);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch_kernel(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

// torch finds the driver's functions through the runtime.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  if (result) *result = cudaDriverEntryPointSuccess;
  return answer(function, dlsym(RTLD_DEFAULT, name) ?: (void*)succeed);
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, result);
}

}  // extern "C"
