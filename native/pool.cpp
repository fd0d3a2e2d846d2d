#include "pool.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <chrono>

#include "require.h"

namespace forerun {
namespace {

constexpr int kMaxThreads = 1024;
// The fields of job_state_: workers inside the job, whether it is open, and the job's number.
constexpr uint64_t kInsideMask = 0xffff;
constexpr uint64_t kOpen = uint64_t(1) << 16;
constexpr int kJobShift = 17;

// How long an idle worker spins before it sleeps: long enough to bridge the Python code between two
// passes, short enough that an idle engine uses no CPU.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
// A waiting thread yields its core after this many spins, which take some tens of microseconds.
constexpr int kSpinsPerYield = 1024;

void relax(int spins) {
  if (spins % kSpinsPerYield == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int checked(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to 1024");
  return threads;
}

std::atomic<int> forks{0};
#if !defined(_WIN32)
[[maybe_unused]] const int kCountingForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif

}  // namespace

Pool::Pool(int threads) : shares_(checked(threads)) { start(); }

Pool::~Pool() { stop(); }

std::unique_lock<std::mutex> Pool::reserve() {
  std::unique_lock lock(caller_mutex_);
  if (lacks_workers()) {
    stop();
    start();
  }
  return lock;
}

bool Pool::lacks_workers() const { return !workers_ || workers_->forks != forks; }

void Pool::start() {
  workers_ = std::make_unique<Workers>();
  workers_->forks = forks;
  try {
    for (int thread = 1; thread < threads(); ++thread) {
      workers_->threads.emplace_back([this, thread] { worker_loop(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  // Workers inherited through a fork are leaked, since even their destructors would wait for ever.
  if (lacks_workers()) return void(workers_.release());
  {
    std::lock_guard lock(workers_->sleep);
    workers_->stopping = true;
  }
  workers_->wake.notify_all();
  for (std::thread& worker : workers_->threads) worker.join();
  workers_.reset();
}

void Pool::dispatch(int tasks, const void* context, Call call) {
  if (task_counts) task_counts->push_back(tasks);
  // Running other small jobs on one thread too was no faster on Zen 4.
  if (tasks <= 1 || threads() == 1) {
    for (int task = 0; task < tasks; ++task) call(context, task, 0);
    return;
  }
  context_ = context;
  call_ = call;
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(int(int64_t(tasks) * thread / threads()), std::memory_order_relaxed);
    shares_[thread].end = int(int64_t(tasks) * (thread + 1) / threads());
  }
  job_state_ = ((job_state_ >> kJobShift) + 1) << kJobShift | kOpen;
  if (workers_->sleepers > 0) {
    std::lock_guard lock(workers_->sleep);
    workers_->wake.notify_all();
  }
  run_tasks(0);
  job_state_ &= ~kOpen;
  for (int spins = 1; job_state_ & kInsideMask; ++spins) relax(spins);
}

void Pool::run_tasks(int thread) {
  for (int step = 0; step < threads(); ++step) {
    Share& share = shares_[(thread + step) % threads()];
    for (int left; (left = share.end - share.next.load(std::memory_order_relaxed)) > 0;) {
      // An atomic claim waits for all earlier stores, so take many tasks at first and fewer near
      // the end.
      const int count = left / 4 + 1;
      const int first = share.next.fetch_add(count, std::memory_order_relaxed);
      for (int task = first; task < std::min(first + count, share.end); ++task) {
        call_(context_, task, thread);
      }
    }
  }
}

void Pool::worker_loop(int thread) {
  for (uint64_t job = 0; !workers_->stopping;) {
    await_job_after(job);
    uint64_t job_state = job_state_;
    while ((job_state & kOpen) && !job_state_.compare_exchange_weak(job_state, job_state + 1)) {
    }
    job = job_state >> kJobShift;
    if (job_state & kOpen) {
      run_tasks(thread);
      --job_state_;
    }
  }
}

void Pool::await_job_after(uint64_t job) {
  const auto ready = [&] { return job_state_ >> kJobShift != job || workers_->stopping; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; !ready(); ++spins) {
    relax(spins);
    if (spins % kSpinsPerYield == 0 && std::chrono::steady_clock::now() > deadline) {
      std::unique_lock lock(workers_->sleep);
      ++workers_->sleepers;
      workers_->wake.wait(lock, ready);
      --workers_->sleepers;
    }
  }
}

}  // namespace forerun
