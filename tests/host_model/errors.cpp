#include "errors.h"

#include <cstdarg>
#include <cstdio>

static char message[512];

void model::fail(const char* format, ...) {
  if (!message[0]) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
  }
  throw Failure{};
}

extern "C" const char* model_error() { return message; }

extern "C" void model_clear_error() { message[0] = 0; }
