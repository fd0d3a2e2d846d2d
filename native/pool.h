// A work-stealing thread pool for numbered tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace forerun {

// Each thread starts on a contiguous share of the tasks, so that it reads weights as one stream,
// and then helps with the others' shares. The caller works too and waits only for threads that
// joined in, so a thread that is asleep or descheduled delays nobody.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Locks the pool; hold the lock while calling run(). After a fork, this restarts the threads.
  std::unique_lock<std::mutex> reserve();

  // Calls body(task, thread) once for each task. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  std::optional<std::vector<int>> task_counts;  // if set, each run() appends its task count

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  // Everything that a fork invalidates: the child has no threads, and their lock may be held for
  // ever.
  struct alignas(128) Workers {
    std::vector<std::thread> threads;
    std::mutex sleep;
    std::condition_variable wake;
    std::atomic<int> sleepers{0};
    std::atomic<bool> stopping{false};
    int forks = 0;  // the fork count when the threads were started
  };

  void start();
  void dispatch(int tasks, const void* context, Call call);
  void run_tasks(int thread);
  void worker_loop(int thread);
  void await_job_after(uint64_t job);
  void stop();
  bool lacks_workers() const;

  std::vector<Share> shares_;
  std::unique_ptr<Workers> workers_;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  // The job's number, whether it can still be joined, and how many workers are inside it.
  alignas(128) std::atomic<uint64_t> job_state_{0};
  alignas(128) std::mutex caller_mutex_;
};

}  // namespace forerun
