// NCCL. Nothing is sent. Each call is a line in the file $NULLGPU_NCCL.<rank>, which nccl_order.py checks.

// nccl.h includes the headers of the small float types, which need more of the CUDA toolkit than torch's wheels have.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "device.h"

struct ncclComm {
  std::string id;
  int size, rank;
};

namespace {

void record(const std::string& line) {
  auto held = lock();
  const char* prefix = getenv("NULLGPU_NCCL");
  if (!prefix) return;
  static FILE* file = fopen((std::string(prefix) + "." + (getenv("RANK") ?: "0")).c_str(), "w");
  fprintf(file, "%s\n", line.c_str());
  fflush(file);
}

size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    default: return 1;
  }
}

// `detail` is the reduction, the root or the peer. `sent_share` is how many times `count` a rank sends in a ring.
ncclResult_t call(const char* name, ncclComm_t comm, const void* buffer, size_t count, ncclDataType_t type, int detail,
                  double sent_share) {
  nullgpu_nccl_bytes += count * size_of(type) * sent_share;
  char line[256];
  snprintf(line, sizeof line, "%s %s %d %d %zu %d %d", name, comm->id.c_str(), comm->size, comm->rank, count, type,
           detail);
  trace("nccl %s\n", line);
  record(line);
  return count && !is_on_device(buffer) ? ncclInvalidArgument : ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return answer(version, NCCL_VERSION_CODE); }
const char* ncclGetErrorString(ncclResult_t) { return "invalid argument (null GPU)"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return answer(error, ncclSuccess); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return answer(size, comm->size); }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return answer(rank, comm->rank); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm{id.internal, size, rank};
  return call("init", *comm, nullptr, 0, ncclInt8, 0, 0);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

// Other ranks' colours are not known here, so the new communicator's size is not either.
ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*) { return ncclInvalidUsage; }

ncclResult_t ncclGroupStart() {
  record("group_start");
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  record("group_end");
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void*, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t) {
  return call("all_reduce", comm, input, count, type, op, 2.0 * (comm->size - 1) / comm->size);
}

ncclResult_t ncclReduceScatter(const void* input, void*, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t) {
  return call("reduce_scatter", comm, input, count, type, op, comm->size - 1);
}

ncclResult_t ncclAllGather(const void* input, void*, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t) {
  return call("all_gather", comm, input, count, type, 0, comm->size - 1);
}

ncclResult_t ncclAlltoAll(const void* input, void*, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t) {
  return call("all_to_all", comm, input, count, type, 0, comm->size - 1);
}

ncclResult_t ncclBroadcast(const void*, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t) {
  return call("broadcast", comm, output, count, type, root, 1);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  return call("send", comm, input, count, type, peer, peer != comm->rank);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  return call("recv", comm, output, count, type, peer, 0);
}

}  // extern "C"
