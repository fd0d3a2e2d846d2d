// Stresses the thread pool, for ThreadSanitizer: more threads than cores, two users, and pauses
// that are long enough for the workers to fall asleep.
#include "pool.h"

#include <chrono>
#include <cstdio>

#include "require.h"

using namespace forerun;

namespace {

void use(Pool& pool, std::vector<int>& by_thread) {
  for (int round = 0; round < 2000; ++round) {
    const auto reservation = pool.reserve();
    // Plain memory, so that any lack of ordering is a race.
    std::vector<int> runs(round % 37);
    pool.run(int(runs.size()), [&](int task, int thread) {
      ++runs[task];
      ++by_thread[thread];
      if (round % 50 == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
    });
    for (int count : runs) require(count == 1, "a task did not run exactly once");
    if (round % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
}

}  // namespace

int main() {
  for (int threads : {2, 3, 16}) {
    Pool pool(threads);
    std::vector<int> by_thread(threads);
    std::thread other([&] { use(pool, by_thread); });
    use(pool, by_thread);
    other.join();
    require(by_thread[1] > 0, "no worker took part");
  }
  std::puts("the pool holds");
}
