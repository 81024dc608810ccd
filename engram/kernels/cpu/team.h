// Runs a kernel's workers on PyTorch's own OpenMP threads.
#pragma once
#include "access.h"

// The runtime's entry points arrive as pointers. Linking one instead could start a second pool of spinning threads.
struct OpenMP {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_index)();
  int (*thread_count)();
};

template <class Call, void (*work)(const Call&, int64_t worker)> void run_workers(const char* packed) {
  Call call;
  memcpy(&call, packed, sizeof call);
  if (call.threads == 1) {
    for (int64_t worker = 0; worker < call.workers; ++worker) work(call, worker);
    return finish_stores();
  }
  const auto share = [](void* data) {
    const Call& call = *static_cast<const Call*>(data);
    const int step = call.openmp->thread_count();
    for (int64_t worker = call.openmp->thread_index(); worker < call.workers; worker += step) work(call, worker);
    finish_stores();
  };
  call.openmp->parallel(share, &call, call.threads, 0);
}
