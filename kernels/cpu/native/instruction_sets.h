// Which builds of the kernels this machine can run.
#pragma once

#include <string>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace greenroom::ISA {

// Best first. Only the portable module is safe to ask, since it loads everywhere.
inline std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      names.push_back("avx512");
    }
    names.push_back("avx2");
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon");
#elif defined(__aarch64__) && defined(__APPLE__)
  names.push_back("neon");  // every Mac with an Arm processor has the dot product
#endif
  names.push_back("portable");
  return names;
}

}  // namespace greenroom::ISA
