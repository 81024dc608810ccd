// Checks one load or store of a kernel, whichever memory it goes to.
#pragma once
#include <stddef.h>

namespace model::cuda {

void check_load(const void* address, size_t bytes);
void check_store(const void* address, size_t bytes);

// `cp.async`, from global to shared memory.
void copy_async(void* to, const void* from, size_t bytes);

}  // namespace model::cuda
