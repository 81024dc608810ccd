#include "shared_memory.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <vector>

#include "errors.h"
#include "threads.h"

namespace model::cuda::shared_memory {
namespace {

constexpr size_t kMargin = 1 << 20, kCellBytes = 2;
constexpr int kMostWarps = kMostThreads / kWarp, kSeveralLanes = -1;

// A warp's epoch is the number of barriers it has passed.
struct Access {
  int warp, thread, epoch;
};

struct Cell {
  enum { kUnwritten, kCopying, kWritten } state = kUnwritten;
  Access last_write;
  std::vector<Access> reads;  // since that write, the latest of each warp
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Copies {
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
};

alignas(1024) char memory[2 * kMargin];
std::vector<Cell> cells;
Copies copies[kMostThreads];

// Vector clocks: warp `a` is ordered after whatever warp `b` did in epochs below `clocks[a][b]`.
using Clock = std::array<int, kMostWarps>;
std::array<Clock, kMostWarps> clocks;

Access now() {
  int thread = thread_index(), warp = thread / kWarp;
  return {warp, thread, clocks[warp][warp]};
}

bool precedes(const Access& earlier, const Access& later) {
  return earlier.thread == later.thread || earlier.epoch < clocks[later.warp][earlier.warp];
}

[[noreturn]] void fail_at_cell(const char* fault, ptrdiff_t cell) {
  fail("%s, at byte %td, by thread %d of block %d", fault, cell * ptrdiff_t(kCellBytes), thread_index(), block_index());
}

template <class Visit>
void visit_cells(const void* address, size_t bytes, Visit visit) {
  ptrdiff_t offset = static_cast<const char*>(address) - static_cast<char*>(base());
  if (offset < 0 || offset + bytes > cells.size() * kCellBytes)
    fail_at_cell("shared access out of bounds", offset / ptrdiff_t(kCellBytes));
  for (size_t index = offset / kCellBytes; index * kCellBytes < offset + bytes; ++index) visit(cells[index], index);
}

void note_read(Cell& cell, const Access& access) {
  for (Access& read : cell.reads)
    if (read.warp == access.warp) {
      read.thread = precedes(read, access) ? access.thread : kSeveralLanes;
      read.epoch = access.epoch;
      return;
    }
  cell.reads.push_back(access);
}

void land(const Copy& copy) {
  memcpy(copy.to, copy.from, copy.bytes);
  Access access = now();
  visit_cells(copy.to, copy.bytes, [&](Cell& cell, size_t) {
    cell.state = Cell::kWritten;
    cell.last_write = access;
  });
}

}  // namespace

void* base() { return memory + kMargin; }

bool is_near(const void* address) { return uintptr_t(address) - uintptr_t(memory) < sizeof memory; }

void read(const void* address, size_t bytes) {
  Access access = now();
  visit_cells(address, bytes, [&](Cell& cell, size_t index) {
    if (cell.state == Cell::kUnwritten) fail_at_cell("read of unwritten shared memory", index);
    if (cell.state == Cell::kCopying) fail_at_cell("read of a copy in flight", index);
    if (!precedes(cell.last_write, access)) fail_at_cell("shared race: read after another's write", index);
    note_read(cell, access);
  });
}

void write(const void* address, size_t bytes) {
  Access access = now();
  visit_cells(address, bytes, [&](Cell& cell, size_t index) {
    if (cell.state == Cell::kCopying) fail_at_cell("write over a copy in flight", index);
    if (cell.state == Cell::kWritten && !precedes(cell.last_write, access))
      fail_at_cell("shared race: write after another's write", index);
    for (const Access& read : cell.reads)
      if (!precedes(read, access)) fail_at_cell("shared race: write after another's read", index);
    cell.state = Cell::kWritten;
    cell.last_write = access;
    cell.reads.clear();
  });
}

void start_copy(void* to, const void* from, size_t bytes) {
  write(to, bytes);
  visit_cells(to, bytes, [](Cell& cell, size_t) { cell.state = Cell::kCopying; });
  copies[thread_index()].uncommitted.push_back({to, from, bytes});
}

void commit_copies() {
  Copies& own = copies[thread_index()];
  own.groups.emplace_back().swap(own.uncommitted);
}

void wait_for_copies(size_t pending_groups) {
  for (auto& groups = copies[thread_index()].groups; groups.size() > pending_groups; groups.pop_front())
    for (const Copy& copy : groups.front()) land(copy);
}

void begin_block(size_t bytes) {
  cells.assign(bytes / kCellBytes, {});
  clocks = {};
  for (int thread = 0; thread < block_size(); ++thread) {
    copies[thread].uncommitted.clear();
    copies[thread].groups.clear();
  }
}

void synchronise(uint32_t warps) {
  Clock joined = {};
  for (int warp = 0; warp < kMostWarps; ++warp)
    if (warps >> warp & 1) {
      ++clocks[warp][warp];
      for (int other = 0; other < kMostWarps; ++other) joined[other] = std::max(joined[other], clocks[warp][other]);
    }
  for (int warp = 0; warp < kMostWarps; ++warp)
    if (warps >> warp & 1) clocks[warp] = joined;
}

void end_thread() {
  commit_copies();
  for (const auto& group : copies[thread_index()].groups)
    if (!group.empty()) fail("thread %d of block %d ended with a copy in flight", thread_index(), block_index());
}

}  // namespace model::cuda::shared_memory
