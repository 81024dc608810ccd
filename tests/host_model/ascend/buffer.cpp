#include "buffer.h"

#include <algorithm>
#include <cstring>

#include "errors.h"

namespace model::ascend {
namespace {

constexpr int64_t kCapacity = 248 * 1024;

struct Block {
  pipes::Instruction write;
  int64_t reads[pipes::kCount] = {};
  // Inside a vector function, a store isn't ordered with later loads and stores.
  int64_t storing_function = 0;
  uint32_t stored_bytes = 0;
};

Block blocks[kCapacity / buffer::kBlockBytes];
int64_t allocated_bytes;
int64_t vector_function;

void require_finished(pipes::Instruction earlier, const char* kind, pipes::Instruction now, int64_t offset) {
  if (!pipes::has_finished(earlier, now.pipe))
    fail("pipe hazard: %s may reach byte %ld of the unified buffer before %s's %s has finished", pipes::name(now.pipe),
         offset, pipes::name(earlier.pipe), kind);
}

int64_t access(const void* address, int64_t bytes, int alignment, pipes::Instruction now, bool is_write) {
  int64_t start = intptr_t(address) - intptr_t(unified_buffer), end = start + bytes;
  if (start < 0 || end > allocated_bytes)
    fail("unified buffer out of bounds: bytes %ld to %ld of %ld", start, end, allocated_bytes);
  if (start % alignment) fail("unified buffer misaligned: byte %ld, for an alignment of %d", start, alignment);

  for (int64_t at = start - start % buffer::kBlockBytes; at < end; at += buffer::kBlockBytes) {
    Block& block = blocks[at / buffer::kBlockBytes];
    require_finished(block.write, "write", now, at);
    if (now.pipe == PIPE_V) {
      uint32_t touched = is_write && bytes < buffer::kBlockBytes ? ((1u << bytes) - 1) << (start - at) : ~0u;
      if (block.storing_function != vector_function) block.stored_bytes = 0;
      if (block.stored_bytes & touched) fail("pipe hazard: a vector function returns to byte %ld, which it stored", at);
      if (is_write) block.storing_function = vector_function, block.stored_bytes |= touched;
    }
    if (!is_write) {
      block.reads[now.pipe] = now.number;
      continue;
    }
    for (int pipe = 0; pipe < pipes::kCount; ++pipe)
      require_finished({pipe_t(pipe), block.reads[pipe]}, "read", now, at);
    block.write = now;
  }
  return start;
}

}  // namespace

alignas(256) uint8_t unified_buffer[kCapacity];
uint8_t buffer::undefined[kCapacity];

void begin_vector_function() { ++vector_function; }

int64_t buffer::read(const void* address, int64_t bytes, int alignment, pipes::Instruction now) {
  return access(address, bytes, alignment, now, false);
}

int64_t buffer::write(const void* address, int64_t bytes, int alignment, pipes::Instruction now) {
  return access(address, bytes, alignment, now, true);
}

void buffer::begin_block(int64_t bytes) {
  if (bytes > kCapacity) fail("the launch asks for %ld bytes of unified buffer, and a core has %ld", bytes, kCapacity);
  allocated_bytes = bytes;
  std::fill_n(blocks, (bytes + kBlockBytes - 1) / kBlockBytes, Block{});
  std::memset(undefined, 1, bytes);
}

}  // namespace model::ascend
