// The state that the stand-ins for the CUDA runtime, the driver, cuBLAS and NCCL share.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>

struct Card {
  const char* name;
  int major, minor;
  int multiprocessors, threads_per_multiprocessor;
  size_t memory, shared_memory_per_block;
};

struct Grid {
  unsigned x, y, z;
};

// Converts to the status type of each library. In all of them, 0 means success.
struct Success {
  template <typename Status>
  operator Status() const { return Status(0); }
};

// Writes a call's output argument, and returns success.
template <typename Out, typename Value>
Success answer(Out* out, Value value) {
  *out = (Out)value;
  return {};
}

// The card that NULLGPU names, and how many of them NULLGPU_COUNT asks for.
const Card& card();
int card_count();
// The runtime and the driver number a device's attributes alike.
int device_attribute(int attribute);
extern thread_local int current_device;

// One lock guards every table, since autograd and FSDP call from several threads.
std::unique_lock<std::recursive_mutex> lock();
// A distinct pointer, for a stream, an event or another opaque handle.
void* new_handle();

// Device memory is address space that nobody may touch, so a host access to it is a segmentation fault.
void* reserve_device_addresses(size_t bytes);
size_t release_device_addresses(void* start);
bool charge_device_memory(size_t bytes);
void refund_device_memory(size_t bytes);
size_t free_device_memory();
bool is_on_device(const void* pointer);

void* allocate_pinned(size_t bytes);
void free_pinned(void* start);
bool is_pinned(const void* pointer);

void name_kernel(const void* kernel, const char* name);
// Counts a launch, and says whether the card would accept its grid, block and shared memory.
bool launch(const void* kernel, Grid grid, Grid block, size_t shared_memory);
void count_wait(const char* what);
// Appends a line to the file that `nullgpu_trace` opened, if there is one.
void trace(const char* format, ...) __attribute__((format(printf, 1, 2)));

// tests/nullgpu/counters.py reads these.
extern "C" {
extern std::atomic<long> nullgpu_launches, nullgpu_waits, nullgpu_pageable_copies, nullgpu_flops, nullgpu_nccl_bytes,
    nullgpu_pinned_bytes;
}
