#include "gpu/runs.hpp"

#include <algorithm>
#include <cstring>

namespace kvatlas::gpu {

ContentRange content_range(const Layout& layout, LayerRange layers) {
  return {layout.layer_offsets()[layers.first], layout.layer_offsets()[layers.first + layers.count]};
}

std::vector<Run> runs_of(const Layout& layout, std::span<const std::span<std::byte>> buffers) {
  std::vector<Run> runs;
  std::size_t content = 0;
  std::uint32_t last_buffer = 0;
  for (const Region& region : layout.regions()) {
    std::byte* base = buffers[region.buffer].data() + region.offset;
    // A CUDA copy must stay within one allocation. Buffers whose blocks interleave are views of the same one.
    const bool one_allocation = region.buffer == last_buffer || layout.blocks() > 1;
    if (!runs.empty() && one_allocation && runs.back().stride == region.block_stride &&
        runs.back().base + runs.back().content.size() == base) {
      runs.back().content.end += region.length;
    } else {
      runs.push_back({base, region.block_stride, {content, content + region.length}});
    }
    content += region.length;
    last_buffer = region.buffer;
  }
  return runs;
}

std::vector<Piece> pieces_of(std::span<const Run> from, std::span<const Run> to, ContentRange range) {
  const auto clip = [](const Run& run, ContentRange content) {
    return Run{run.base + (content.begin - run.content.begin), run.stride, content};
  };
  std::vector<Piece> pieces;
  pieces.reserve(std::max(from.size(), to.size()));
  auto source = from.begin(), target = to.begin();
  for (std::size_t begin = range.begin; begin < range.end;) {
    while (source->content.end <= begin) ++source;
    while (target->content.end <= begin) ++target;
    const ContentRange content{begin, std::min({source->content.end, target->content.end, range.end})};
    pieces.push_back({clip(*source, content), clip(*target, content)});
    begin = content.end;
  }
  return pieces;
}

void copy_pieces(std::span<const Piece> pieces, std::span<const BlockMove> moves) {
  for (const BlockMove move : moves) {
    for (const Piece& piece : pieces) std::memcpy(piece.to.at(move.to), piece.from.at(move.from), piece.size());
  }
}

}  // namespace kvatlas::gpu
