// A Thrust loop that allocates at each step, and knows nothing of ebbflow. Prints its result and its best time.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

static unsigned long long run(int steps) {
  unsigned long long sum = 0;
  for (int step = 0; step < steps; step++) {
    thrust::device_vector<unsigned> values((1 + step % 7) << 19, step), sums(values.size());
    thrust::inclusive_scan(values.begin(), values.end(), sums.begin());
    sum += thrust::reduce(sums.begin(), sums.end());
  }
  return sum;
}

int main() {
  unsigned long long sum = run(7);
  double best = 1e9;
  for (int round = 0; round < 5; round++) {
    const auto start = std::chrono::steady_clock::now();
    sum += run(28);
    best = std::min(best, std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  std::printf("%llu %.1f\n", sum, best);
}
