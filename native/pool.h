// Threads that share out numbered tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace forerun {

// Each thread starts on a contiguous share of the tasks, so that it reads weights as one stream,
// and then helps with the others' shares. The caller works too and waits only for threads that
// joined in, so one that is asleep or has lost its core delays nobody.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Hold this while calling run().
  std::unique_lock<std::mutex> reserve() { return std::unique_lock(user_); }

  // Calls body(task, thread) once for each task. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void dispatch(int tasks, const void* context, Call call);
  void work(int thread);
  void serve(int thread);
  void await_job_after(uint64_t job);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  // The job's number, whether it can still be joined, and how many workers are inside it.
  alignas(128) std::atomic<uint64_t> state_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex user_;
  std::mutex sleep_;
  std::condition_variable wake_;
};

}  // namespace forerun
