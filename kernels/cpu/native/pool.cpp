#include "pool.h"

namespace greenroom::ISA {
namespace {

// Waits busily, but offers the core now and then: the awaited thread may be queued behind this one.
class Spinner {
 public:
  void wait() {
    if (++spins_ % kSpinsPerYield == 0) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

 private:
  static constexpr unsigned kSpinsPerYield = 1024;
  unsigned spins_ = 0;
};

}  // namespace

ThreadPool::ThreadPool(int threads) : size_(threads), shares_(new Share[threads]) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] { help(thread); });
  }
}

ThreadPool::~ThreadPool() {
  set_state(kStopping);
  for (std::thread& helper : helpers_) helper.join();
}

ThreadPool::Awake::Awake(ThreadPool& pool) : pool_(pool) { pool_.set_state(kAwake); }
ThreadPool::Awake::~Awake() { pool_.set_state(kAsleep); }

void ThreadPool::set_state(State state) {
  state_.store(state);
  if (state != kAsleep) state_.notify_all();
}

uint64_t ThreadPool::progress() const {
  uint64_t total = 0;
  for (int i = 0; i < size_; ++i) total += shares_[i].finished.load(std::memory_order_relaxed);
  return total;
}

void ThreadPool::run(int count, const void* task, Call call) {
  if (count == 1) return call(task, 0);
  task_ = task;
  call_ = call;
  for (int i = 0; i < size_; ++i) {
    shares_[i].next.store(int64_t(count) * i / size_, std::memory_order_relaxed);
    shares_[i].end = int64_t(count) * (i + 1) / size_;
  }
  ++job_;
  work(0);
  ++job_;
  for (Spinner spinner; helping_.load() != 0;) spinner.wait();
}

void ThreadPool::work(int thread) {
  std::atomic<uint64_t>& finished = shares_[thread].finished;
  for (int offset = 0; offset < size_; ++offset) {
    Share& share = shares_[(thread + offset) % size_];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index >= share.end) break;
      call_(task_, index);
      finished.store(finished.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }
  }
}

void ThreadPool::help(int thread) {
  uint64_t last_job = 0;
  Spinner spinner;
  for (int state; (state = state_.load()) != kStopping;) {
    const uint64_t job = job_.load();
    if (job % 2 == 1 && job != last_job) {
      // Announce first, then look again: either the job is still open and its owner will wait
      // for this thread, or it has closed and its task may be gone.
      ++helping_;
      if (job_.load() == job) work(thread);
      --helping_;
      last_job = job;
      spinner = {};
    } else if (state == kAsleep) {
      state_.wait(kAsleep);
    } else {
      spinner.wait();
    }
  }
}

}  // namespace greenroom::ISA
