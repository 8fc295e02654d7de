// What an operator's schema says that it does to the memory of its arguments.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "spin_lock.h"

namespace ebbflow {

struct Operator {
  enum Kind {
    // It touches memory only by calling other operators: a view, or a name in a profile.
    kTransparent,
    // PyTorch's own, which is done with its tensors once it has queued its work on the current stream.
    kKernel,
    // An extension's, which may keep addresses or use other streams.
    kForeign,
    // The same, but it keeps its tensors alive for the streams of its own.
    kCollective,
  };

  Kind kind = kTransparent;
  std::uint64_t name = 0;
  // Whether it looks only at the shapes of its arguments.
  bool is_factory = false;
  std::vector<bool> writes;

  static const Operator& of(const at::RecordFunction& call) {
    static const Operator transparent, foreign{kForeign, 0, false, {}}, collective{kCollective, 0, false, {}};
    std::string_view name = call.name();
    if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
      return name.starts_with("torch::autograd::CppNode") ? foreign : transparent;
    } else if (!name.starts_with("aten::")) {
      if (!call.operator_name()) return transparent;
      return name.starts_with("c10d::") || name.starts_with("_c10d_functional") ? collective : foreign;
    }
    // A schema's name stays at one address. The table is never destroyed, since operators run until the very end.
    static auto& known = *new std::unordered_map<const char*, Operator>;
    static SpinLock mutex;
    std::lock_guard lock(mutex);
    if (auto found = known.find(name.data()); found != known.end()) return found->second;
    auto schema = call.operator_schema();
    return schema ? known[name.data()] = from(*schema) : transparent;
  }

 private:
  static Operator from(const c10::FunctionSchema& schema) {
    Operator facts;
    bool is_view = false;
    for (const c10::Argument& argument : schema.arguments()) {
      const c10::AliasInfo* alias = argument.alias_info();
      // The norms and cuDNN's recurrent layers write these, and their schemas do not say so.
      const std::string& name = argument.name();
      bool is_state = name.starts_with("running_") || name == "dropout_state" || name == "reserve";
      facts.writes.push_back(is_state || (alias && alias->isWrite()));
      is_view |= alias && !alias->isWrite();
    }
    const std::string& name = schema.name();
    bool only_reads = std::ranges::count(facts.writes, true) == 0;
    facts.kind = is_view && only_reads ? kTransparent : kKernel;
    facts.name = std::hash<std::string>{}(name + '.' + schema.overload_name());
    facts.is_factory = only_reads && (name.ends_with("_like") || name.starts_with("aten::new_"));
    return facts;
  }
};

}  // namespace ebbflow
