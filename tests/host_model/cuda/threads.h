// A launch's threads. Each is a fiber, and runs until it must wait for others.
#pragma once
#include <stddef.h>

namespace model::cuda {

constexpr int kWarp = 32, kMostThreads = 1024;

struct Launch {
  void (*kernel)(void** arguments);
  void** arguments;
  int blocks, threads, shared_bytes;
};

// Runs the blocks one after another. Returns false after a fault.
bool run(const Launch& launch);

int block_index();
int thread_index();
int block_size();
bool is_on_stack(const void* address);

// Waits until `threads` threads, in whole warps, have come to this barrier. Orders their shared-memory accesses.
void barrier(int id, int threads);

// Returns the `value` that `lane` of this warp passes. Orders no memory access, as on the device.
float shuffle(float value, int lane);

}  // namespace model::cuda
