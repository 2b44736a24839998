// The CUDA driver (libcuda), which Triton, expandable segments and symmetric memory call; and NVML's device count.
#include <cuda.h>
#include <fcntl.h>

#include "device.h"

namespace {

int context;

}  // namespace

extern "C" {

// Devices and contexts

CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device); }
CUresult cuCtxGetCurrent(CUcontext* current) { return answer(current, &context); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice) { return answer(primary, &context); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "invalid value (null GPU)"); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return answer(value, device_attribute(attribute));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, device == current_device);
}

// NVRTC, which compiles operators such as erfinv, would call through this table if it were told that there is one.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// Through NVML, torch counts devices without initialising CUDA, so that the process can still fork.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(int* count) { return answer(count, card_count()); }

// Kernels

CUresult cuModuleLoad(CUmodule* module, const char*) { return answer(module, new_handle()); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new_handle()); }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  answer(kernel, new_handle());
  name_kernel(*kernel, name);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream, void**, void**) {
  bool accepted = launch(kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_memory);
  return accepted ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  return cuLaunchKernel(kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, nullptr, nullptr, nullptr);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (!is_on_device((void*)pointer) && !is_pinned((void*)pointer)) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}

// Virtual memory. Addresses are free, and the card is charged for each handle, which points to its size.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return answer(bytes, 2 << 20);
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return answer(start, reserve_device_addresses(bytes));
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  release_device_addresses((void*)start);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  return charge_device_memory(bytes) ? answer(handle, new size_t(bytes)) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  refund_device_memory(*(size_t*)handle);
  delete (size_t*)handle;
  return CUDA_SUCCESS;
}

// Ranks send each other these file descriptors, so they have to be real.
CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle, CUmemAllocationHandleType,
                                      unsigned long long) {
  return answer(static_cast<int*>(descriptor), open("/dev/null", O_RDONLY));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void*, CUmemAllocationHandleType) {
  return answer(handle, new size_t(0));
}

}  // extern "C"
