// A core's pipes. The model runs instructions in program order, and tracks what the flags really guarantee.
#pragma once
#include <stdint.h>

#include "ascendc.h"

namespace model::ascend::pipes {

constexpr int kCount = 3;

// An instruction: the `number`th that its pipe was given. Number 0 stands for none.
struct Instruction {
  pipe_t pipe = PIPE_V;
  int64_t number = 0;
};

const char* name(pipe_t pipe);
Instruction issue(pipe_t pipe);

// Whether `earlier` is certain to have finished before the next instruction of `pipe` starts.
bool has_finished(Instruction earlier, pipe_t pipe);

void begin_block();
void end_block();

}  // namespace model::ascend::pipes
