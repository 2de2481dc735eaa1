// The threads that share a step's work.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace greenroom::ISA {

class ThreadPool {
 public:
  // The caller counts as one of the threads.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return size_; }

  // Grows while tasks finish, so that a supervisor can tell a long step from a hang.
  uint64_t progress() const;

  // Helpers spin for work while one of these exists, and sleep otherwise.
  class Awake {
   public:
    explicit Awake(ThreadPool& pool);
    ~Awake();

   private:
    ThreadPool& pool_;
  };

  // Calls task(i) for each i below count. No result may depend on which thread runs a task.
  template <class F>
  void for_each(int count, const F& task) {
    run(count, &task, [](const void* f, int i) { (*static_cast<const F*>(f))(i); });
  }

  // The same for tasks so cheap that `grain` of them make one worth handing to another thread.
  template <class F>
  void for_each(int count, int grain, const F& task) {
    for_each((count + grain - 1) / grain, [&](int chunk) {
      for (int i = chunk * grain; i < count && i < (chunk + 1) * grain; ++i) task(i);
    });
  }

 private:
  using Call = void (*)(const void*, int);

  // Each thread starts on a contiguous share, so that it reads weights as one stream, and then
  // takes from the others' shares, so that a thread that lost its core holds nobody up.
  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
    std::atomic<uint64_t> finished{0};
  };
  enum State : int { kAsleep, kAwake, kStopping };

  void run(int count, const void* task, Call call);
  void work(int thread);
  void help(int thread);
  void set_state(State state);

  const int size_;
  std::unique_ptr<Share[]> shares_;
  std::vector<std::thread> helpers_;
  alignas(64) std::atomic<uint64_t> job_{0};  // odd while a job is open to helpers
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> state_{kAsleep};
  alignas(64) std::atomic<int> helping_{0};
};

}  // namespace greenroom::ISA
