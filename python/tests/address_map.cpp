// Random calls to the PyTorch allocator's table of addresses, checked against the standard library's.
#include "address_map.h"

#include <cassert>
#include <map>
#include <random>

struct Value {
  int step;
};

int main() {
  ebbflow::AddressMap<Value> ours;
  std::map<void*, std::pair<Value*, int>> expected;
  std::mt19937_64 dice;
  for (int step = 0; step < 200'000; ++step) {
    // The range widens, so the table grows while it is in use.
    void* key = reinterpret_cast<void*>(512 * (1 + dice() % (1 + step / 10)));
    auto known = expected.find(key);
    if (known == expected.end()) {
      assert(!ours.find(key) && !ours.unlink(key));
      Value& value = ours.add(key) = {step};
      expected[key] = {&value, step};
      continue;
    }
    auto [place, added] = known->second;
    assert(ours.find(key) == place && place->step == added);
    auto* node = ours.unlink(key);
    assert(node == place && !ours.find(key));
    // Some stay out, as while a free waits for its block's user.
    if (step % 16) ours.recycle(node);
    expected.erase(known);
  }
  assert(expected.size() > 4096);
  ours.for_each([&](const auto& node) { assert(expected.erase(node.key) == 1); });
  assert(expected.empty());
}
