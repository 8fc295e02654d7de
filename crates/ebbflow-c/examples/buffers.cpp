// Owning buffers, and what running out looks like. Runs with or without a GPU.
#include <ebbflow.hpp>

#include <cstdio>
#include <vector>

int main() {
  ebbflow::pool pool("auto", "limit=64MiB");
  ebbflow::buffer<int> values(pool, 4);
  values.fill(7);

  std::vector<int> result(values.size());
  ebbflow::check(ebbflow_download(pool, result.data(), values.data(), values.size_bytes(), values.stream()));
  ebbflow::check(ebbflow_stream_synchronize(pool, values.stream()));

  try {
    ebbflow::buffer<char> too_much(pool, 1 << 30);
  } catch (const std::bad_alloc& error) {
    std::puts(error.what());
    return result != std::vector<int>(4, 7);
  }
  return 1;
}
