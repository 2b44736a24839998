// The cards, their memory, and the counters.
#include "device.h"

#include <cuda.h>
#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

extern "C" {
std::atomic<long> nullgpu_launches, nullgpu_waits, nullgpu_pageable_copies, nullgpu_flops, nullgpu_nccl_bytes,
    nullgpu_pinned_bytes;
}
thread_local int current_device = 0;

namespace {

const Card CARDS[] = {
    {"NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 85028503552, 232448},
    {"NVIDIA A100-SXM4-80GB", 8, 0, 108, 2048, 85097971712, 166912},
    {"NVIDIA GeForce RTX 4090", 8, 9, 128, 1536, 25386352640, 101376},
    {"Tesla T4", 7, 5, 40, 1024, 15828320256, 65536},
};
// About what a real CUDA context and its kernels take.
const size_t CONTEXT_BYTES = 600ul << 20;

using Ranges = std::map<const char*, size_t>;

struct Tables {
  std::recursive_mutex mutex;
  Ranges device, pinned;
  size_t device_bytes = CONTEXT_BYTES;
  std::map<const void*, std::string> kernel_names;
  FILE* trace = nullptr;
};

// It is never destroyed, because torch still calls CUDA while the process exits.
Tables& tables() {
  static Tables* tables = new Tables;
  return *tables;
}

void* map_range(Ranges& ranges, size_t bytes, int protection) {
  auto held = lock();
  // The extra byte gives an empty allocation an address of its own.
  void* start = mmap(nullptr, bytes + 1, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ranges[static_cast<char*>(start)] = bytes;
  return start;
}

size_t unmap_range(Ranges& ranges, void* start) {
  auto held = lock();
  auto range = ranges.extract(static_cast<char*>(start));
  if (!range) return 0;
  munmap(start, range.mapped() + 1);
  return range.mapped();
}

bool contains(const Ranges& ranges, const void* pointer) {
  auto held = lock();
  auto range = ranges.upper_bound(static_cast<const char*>(pointer));
  if (range == ranges.begin()) return false;
  --range;
  return pointer < range->first + range->second;
}

}  // namespace

const Card& card() {
  const char* wanted = getenv("NULLGPU") ?: "H100";
  for (const Card& card : CARDS)
    if (strstr(card.name, wanted)) return card;
  fprintf(stderr, "NULLGPU is %s, but it must be H100, A100, 4090 or T4\n", wanted);
  abort();
}

int card_count() { return atoi(getenv("NULLGPU_COUNT") ?: "1"); }

int device_attribute(int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return card().shared_memory_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card().shared_memory_per_block + 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card().multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return card().threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card().major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card().minor;
    // These four are an H100's on every card.
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(tables().mutex); }

void* new_handle() { return calloc(1, 64); }

void* reserve_device_addresses(size_t bytes) { return map_range(tables().device, bytes, PROT_NONE); }

size_t release_device_addresses(void* start) { return unmap_range(tables().device, start); }

bool charge_device_memory(size_t bytes) {
  auto held = lock();
  if (bytes > free_device_memory()) return false;
  tables().device_bytes += bytes;
  return true;
}

void refund_device_memory(size_t bytes) {
  auto held = lock();
  tables().device_bytes -= bytes;
}

size_t free_device_memory() { return card().memory - tables().device_bytes; }

bool is_on_device(const void* pointer) { return contains(tables().device, pointer); }

void* allocate_pinned(size_t bytes) {
  nullgpu_pinned_bytes += bytes;
  return map_range(tables().pinned, bytes, PROT_READ | PROT_WRITE);
}

void free_pinned(void* start) { nullgpu_pinned_bytes -= unmap_range(tables().pinned, start); }

bool is_pinned(const void* pointer) { return contains(tables().pinned, pointer); }

void name_kernel(const void* kernel, const char* name) {
  auto held = lock();
  tables().kernel_names[kernel] = std::string(name, strnlen(name, 160));
}

bool launch(const void* kernel, Grid grid, Grid block, size_t shared_memory) {
  auto held = lock();
  nullgpu_launches++;
  unsigned threads = block.x * block.y * block.z;
  trace("kernel %s grid=%u,%u,%u threads=%u shared=%zu\n", tables().kernel_names[kernel].c_str(), grid.x, grid.y,
        grid.z, threads, shared_memory);
  return grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 && threads <= 1024 &&
         shared_memory <= card().shared_memory_per_block;
}

void count_wait(const char* what) {
  nullgpu_waits++;
  trace("wait %s\n", what);
}

void trace(const char* format, ...) {
  auto held = lock();
  if (!tables().trace) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(tables().trace, format, arguments);
  va_end(arguments);
}

// Starts to append a line for each launch, copy and wait to a file. A null path stops it.
extern "C" void nullgpu_trace(const char* path) {
  auto held = lock();
  if (tables().trace) fclose(tables().trace);
  tables().trace = path ? fopen(path, "a") : nullptr;
}
