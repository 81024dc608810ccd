// The device's global memory: the tensors that Python registered for this call.
//
// Call these before each access. They count its bytes, and fail on
// - a byte outside every tensor (the gaps between a strided tensor's rows are outside),
// - a write to an input, or a read of output that nothing has written,
// - a byte that one actor writes and another touches in the same launch.
//
// An actor is whatever runs in order: a CUDA thread, an Ascend core. Number them from 0.
#pragma once
#include <stddef.h>

namespace model::global_memory {

void read(const void* address, size_t bytes, int actor);
void write(const void* address, size_t bytes, int actor);

// Everything before this has finished, so any actor may use its results.
void begin_launch();

}  // namespace model::global_memory
