// Turns a layout and its buffers into address ranges (runs), and two storages' runs into the copies that move a block.
#pragma once

#include <kvatlas/gpu/transfer.hpp>

namespace kvatlas::gpu {

/// Part of a block's content, in bytes.
struct ContentRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
};

ContentRange content_range(const Layout& layout, LayerRange layers);

/// Adjacent regions, merged into one. In block b, `content` lies at `base + b * stride`.
struct Run {
  std::byte* base = nullptr;
  std::size_t stride = 0;
  ContentRange content;

  std::byte* at(std::size_t block) const { return base + block * stride; }
};

/// The runs of a layout, in the order of the content.
std::vector<Run> runs_of(const Layout& layout, std::span<const std::span<std::byte>> buffers);

/// Content that is contiguous at both ends. Both runs have the same `content`.
struct Piece {
  Run from;
  Run to;

  std::size_t size() const { return from.content.size(); }
};

/// The pieces in which `range` of each block moves.
std::vector<Piece> pieces_of(std::span<const Run> from, std::span<const Run> to, ContentRange range);

/// Copies blocks with the CPU.
void copy_pieces(std::span<const Piece> pieces, std::span<const BlockMove> moves);

}  // namespace kvatlas::gpu
