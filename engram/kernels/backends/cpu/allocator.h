// A PyTorch allocator that keeps freed memory for the next large tensor, because fresh pages cost more than a kernel.
//
// PyTorch calls the deleter exactly where it would call `free`. So nothing that can still be reached is handed out.
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <map>

namespace {

constexpr size_t HUGE_PAGE = 2 << 20;
constexpr int COLLAPSE = 25;  // `MADV_COLLAPSE`, which older C libraries lack, and Linux before 6.1 refuses
// What was needed is forgotten after this many times as much has been asked for. That bounds the share of fresh pages.
constexpr size_t TURNOVERS = 4;

size_t whole_pages(size_t bytes) { return (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE; }

// Ranges of whole huge pages. All together, they take at most 1.25 times the most that was lately in use at once.
class Pool {
 public:
  std::mutex mutex;
  bool has_huge_pages = false;  // `COLLAPSE` would override the system's "never"

  char* take(size_t size) {
    const size_t needed = used_bytes_ + size;
    recent_peak_ = std::max(recent_peak_, needed);
    char* start = take_idle(size);
    if (!start) {
      keep_idle(allowed() - needed);
      if (!(start = map(size))) {
        recent_peak_ = used_bytes_;
        return nullptr;
      }
    }
    used_[start] = size;
    used_bytes_ = needed;
    if ((asked_bytes_ += size) > TURNOVERS * allowed()) {
      earlier_peak_ = std::exchange(recent_peak_, needed);
      asked_bytes_ = 0;
      keep_idle(allowed() - needed);
    }
    return start;
  }

  void give_back(char* start) {
    size_t size = used_.extract(start).mapped();
    // A range that Linux has reclaimed from comes back in small pages, on which a step takes half as long again.
    if (has_huge_pages && asked_bytes_ < allowed()) madvise(start, size, COLLAPSE);
    madvise(start, size, MADV_FREE);  // Linux may now take the pages. Until it does, a write keeps them with no fault.
    used_bytes_ -= size;
    idle_bytes_ += size;
    if (auto after = idle_.extract(start + size)) size += after.mapped();
    auto range = idle_.emplace(start, size).first;
    if (range == idle_.begin()) return;
    if (auto before = std::prev(range); before->first + before->second == start) {
      before->second += size;
      idle_.erase(range);
    }
  }

  // The smallest ranges go first, since they fit the fewest tensors.
  void keep_idle(size_t most) {
    while (idle_bytes_ > most) {
      const auto range = smallest_idle(0);
      const size_t cut = std::min(range->second, whole_pages(idle_bytes_ - most));
      munmap(range->first + range->second - cut, cut);
      idle_bytes_ -= cut;
      if (!(range->second -= cut)) idle_.erase(range);
    }
  }

  void empty() {
    keep_idle(0);
    earlier_peak_ = recent_peak_ = used_bytes_;
    asked_bytes_ = 0;
  }

  size_t idle_bytes() const { return idle_bytes_; }

 private:
  using Ranges = std::map<char*, size_t>;

  size_t allowed() const { return std::max(earlier_peak_, recent_peak_) / 4 * 5; }

  Ranges::iterator smallest_idle(size_t least) {
    auto best = idle_.end();
    for (auto range = idle_.begin(); range != idle_.end(); ++range)
      if (range->second >= least && (best == idle_.end() || range->second < best->second)) best = range;
    return best;
  }

  char* take_idle(size_t size) {
    const auto range = smallest_idle(size);
    if (range == idle_.end()) return nullptr;
    const auto [start, length] = *range;
    idle_.erase(range);
    if (length > size) idle_[start + size] = length - size;
    idle_bytes_ -= size;
    return start;
  }

  static char* map(size_t size) {
    void* mapped = mmap(nullptr, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    // Linux hands out addresses downwards. So the top is kept, where it can join the range before it.
    const size_t tail = uintptr_t(mapped) % HUGE_PAGE;
    char* start = (char*)mapped + HUGE_PAGE - tail;
    munmap(mapped, HUGE_PAGE - tail);
    if (tail) munmap(start + size, tail);
    madvise(start, size, MADV_HUGEPAGE);
    return start;
  }

  Ranges idle_, used_;
  size_t idle_bytes_ = 0, used_bytes_ = 0, asked_bytes_ = 0, recent_peak_ = 0, earlier_peak_ = 0;
};

Pool& pool = *new Pool;  // never destroyed: a tensor may outlive this library's statics

struct ReusingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= HUGE_PAGE) {  // a storage keeps its allocator, and may be resized to anything
      std::unique_lock lock(pool.mutex);
      if (char* start = pool.take(whole_pages(bytes))) {
        lock.unlock();
        c10::profiledCPUMemoryReporter().New(start, bytes);
        return {start, start, &release, c10::kCPU};
      }
      pool.empty();
    }
    return c10::GetCPUAllocator()->allocate(bytes);  // which also raises PyTorch's usual error for want of memory
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static void release(void* start) {
    c10::profiledCPUMemoryReporter().Delete(start);
    std::lock_guard lock(pool.mutex);
    pool.give_back((char*)start);
  }
};

// After a fork, both sides would copy each idle page at its first write, 4 KB at a time.
void before_fork() {
  pool.mutex.lock();
  pool.keep_idle(0);
}

void after_fork() { pool.mutex.unlock(); }

}  // namespace

extern "C" c10::Allocator* allocator() {
  static auto* const only = (pthread_atfork(before_fork, after_fork, after_fork), new ReusingAllocator);
  return only;
}

extern "C" void allow_huge_pages() { pool.has_huge_pages = true; }

extern "C" void empty_cache() {
  std::lock_guard lock(pool.mutex);
  pool.empty();
}

extern "C" size_t idle_bytes() {
  std::lock_guard lock(pool.mutex);
  return pool.idle_bytes();
}
