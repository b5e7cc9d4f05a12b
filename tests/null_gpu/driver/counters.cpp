// What counters.py reads.
#include "state.h"

// A line for each counter: its value, a tab and its name. The text is valid until this thread's next call.
EXPORT const char* null_counters() {
  Lock lock;
  static thread_local std::string text;
  text.clear();
  for (const auto& [name, value] : gpu().counters) text += std::to_string(value) + "\t" + name + "\n";
  return text.c_str();
}

EXPORT size_t null_used_bytes() { return gpu().used_bytes; }
EXPORT size_t null_peak_bytes() { return gpu().peak_bytes; }

EXPORT void null_reset_peak() {
  Lock lock;
  gpu().peak_bytes = gpu().used_bytes;
}
