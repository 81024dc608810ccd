// How a model reports a fault: the first one ends the launch, and Python raises it as `ModelError`.
#pragma once

namespace model {

struct Failure {};

// Records the message and throws `Failure`.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Wrap each entry from Python, and each fiber, in this: an exception can't leave either. Returns whether all went well.
template <class Body>
bool guarded(Body body) {
  try {
    body();
    return true;
  } catch (const Failure&) {
    return false;
  }
}

}  // namespace model
