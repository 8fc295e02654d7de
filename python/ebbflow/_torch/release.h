// What differs between releases of PyTorch, other than the signatures of methods.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

// `build.py` defines EBBFLOW_TORCH, as 211 for PyTorch 2.11. Every method that a release has is marked `override`
// for that release, so a changed signature stops the build and cannot leave the base class's method in place.

namespace ebbflow {

namespace caching = c10::cuda::CUDACachingAllocator;

#if EBBFLOW_TORCH >= 211
namespace records = c10::CachingDeviceAllocator;
#else
namespace records = caching;
#endif

using c10::DeviceIndex;
using c10::CachingDeviceAllocator::DeviceStats;
using c10::cuda::MempoolId_t;
using records::AnnotationEntry;
using records::CreateContextFn;
using records::RecordContext;
using records::SegmentInfo;
using records::TraceEntry;

}  // namespace ebbflow
