// The unified buffer. Each access is checked for bounds, alignment and hazards with the other pipes.
#pragma once
#include <stdint.h>

#include "pipes.h"

namespace model::ascend::buffer {

constexpr int kBlockBytes = 32;

// Both return the access's offset. Hazards are judged by whole blocks.
int64_t read(const void* address, int64_t bytes, int alignment, pipes::Instruction);
int64_t write(const void* address, int64_t bytes, int alignment, pipes::Instruction);

// One entry for each byte: nonzero if it is unwritten, or was computed from what is.
extern uint8_t undefined[];

void begin_block(int64_t bytes);

}  // namespace model::ascend::buffer
