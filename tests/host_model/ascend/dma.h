#pragma once

namespace model::ascend::dma {

void begin_block();

}  // namespace model::ascend::dma
