// Describes where the bytes of each block lie in memory. A layout is immutable, so any thread may read it.
//
// A block's content is its layers in order, and a layer's content is its regions in order. A transfer keeps that
// content, so any two layouts whose layers have equal sizes can exchange blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kvatlas::gpu {

inline constexpr std::size_t max_block_bytes = std::size_t{1} << 30;
inline constexpr std::size_t max_regions = std::size_t{1} << 18;

/// One block as the array [layers][outer][tokens][inner].
struct BlockShape {
  std::uint32_t layers = 1;
  /// 2 for keys and values; 1 for MLA, or where both share the inner axis.
  std::uint32_t outer = 2;
  std::uint32_t tokens = 16;
  /// Heads times head size.
  std::uint32_t inner = 0;
  std::uint32_t element_bytes = 2;
};

/// The order of the first two axes in a layer's tensor.
enum class LayerOrder : std::uint8_t { outer_first, block_first };

/// A piece that every block has. For block b it is `length` bytes at `offset + b * block_stride` in its buffer.
struct Region {
  std::uint32_t layer = 0;
  std::uint32_t buffer = 0;
  std::size_t offset = 0;
  std::size_t block_stride = 0;
  std::size_t length = 0;

  friend bool operator==(const Region&, const Region&) = default;
};

/// An engine's tensor for one layer, which may be any strided view.
struct TensorShape {
  std::vector<std::size_t> sizes;
  /// In elements.
  std::vector<std::size_t> strides;
  std::size_t element_bytes = 2;
  /// The axis that counts blocks. Its size may be a multiple of the block count, where kernels split each block.
  std::size_t block_axis = 0;
};

/// Each constructor throws std::invalid_argument, with the reason, for a shape that does not add up.
class Layout {
 public:
  /// One buffer of whole blocks, each starting at a multiple of `alignment`, a power of two.
  static Layout contiguous(std::uint32_t blocks, const BlockShape& shape, std::size_t alignment = 1);

  /// A buffer for each layer. Each region starts at a multiple of `alignment`.
  static Layout per_layer(std::uint32_t blocks, const BlockShape& shape, LayerOrder order, std::size_t alignment = 1);

  /// Buffer i is the tensor of layer i, from its first element. A layer's content is its bytes in address order.
  static Layout of_tensors(std::uint32_t blocks, std::span<const TensorShape> layers);

  /// Any regions that do not overlap, listed layer by layer.
  Layout(std::uint32_t blocks, std::vector<Region> regions);

  /// A contiguous layout with the same layers as this one, for use in a host or disk tier.
  Layout packed(std::uint32_t blocks, std::size_t alignment = 1) const;

  std::uint32_t blocks() const { return blocks_; }
  std::uint32_t layers() const { return static_cast<std::uint32_t>(layer_offsets_.size() - 1); }
  /// A block's content, without padding.
  std::size_t block_bytes() const { return layer_offsets_.back(); }
  /// Where each layer starts in a block's content, and last of all where the content ends.
  const std::vector<std::size_t>& layer_offsets() const { return layer_offsets_; }
  const std::vector<Region>& regions() const { return regions_; }
  /// The minimum size of each buffer.
  const std::vector<std::size_t>& buffer_bytes() const { return buffer_bytes_; }

 private:
  std::uint32_t blocks_;
  std::vector<Region> regions_;
  std::vector<std::size_t> layer_offsets_;
  std::vector<std::size_t> buffer_bytes_;
};

}  // namespace kvatlas::gpu
