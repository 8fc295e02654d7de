// The text of `torch.OutOfMemoryError`. Programs match its opening sentences, so those are worded as PyTorch's are.
#pragma once

#include <cstdio>
#include <string>

#include "ledger.h"

namespace ebbflow {

inline std::string in_units(std::uint64_t bytes) {
  if (bytes <= 1024) return std::to_string(bytes) + " bytes";
  int steps = bytes <= 1 << 20 ? 1 : bytes <= 1 << 30 ? 2 : 3;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %ciB", static_cast<double>(bytes) / (1 << 10 * steps), "KMG"[steps - 1]);
  return text;
}

inline std::string out_of_memory_text(const Block& block, std::uint64_t allocated, std::uint64_t reserved,
                                      const std::string& explanation) {
  std::string wanted = block.bytes >= kImpossible ? "more than 1EB memory" : in_units(block.bytes);
  std::string text = "CUDA out of memory. Tried to allocate " + wanted + ". ";
  std::size_t free = 0, total = 0;
  if (succeeded(cudaMemGetInfo(&free, &total))) {
    text += c10::str("GPU ", +block.device, " has a total capacity of ", in_units(total), " of which ", in_units(free),
                     " is free. ");
  }
  std::uint64_t unused = reserved - std::min(reserved, allocated);
  return c10::str(text, "Of the allocated memory ", in_units(allocated), " is allocated by PyTorch, and ",
                  in_units(unused), " is reserved by PyTorch but unallocated. ebbflow: ", explanation);
}

}  // namespace ebbflow
