#include <fmt/core.h>
#include <kvatlas/gpu/layout.hpp>

#include <algorithm>
#include <bit>
#include <initializer_list>
#include <stdexcept>
#include <tuple>

#include "alignment.hpp"

namespace kvatlas::gpu {
namespace {

// Far above any memory or disk, and low enough that a few such sizes add up without wrapping.
constexpr std::size_t max_bytes = std::size_t{1} << 56;

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> reason, Args&&... args) {
  throw std::invalid_argument("layout: " + fmt::format(reason, std::forward<Args>(args)...));
}

std::size_t product(std::initializer_list<std::size_t> factors) {
  std::size_t result = 1;
  for (const std::size_t factor : factors) {
    if (__builtin_mul_overflow(result, factor, &result) || result > max_bytes) refuse("the sizes overflow");
  }
  return result;
}

void check_region_count(std::size_t count) {
  if (count > max_regions) refuse("a block would have {} separate regions, and the limit is {}", count, max_regions);
}

void check_alignment(std::size_t alignment) {
  if (!std::has_single_bit(alignment) || alignment > max_alignment) {
    refuse("the alignment must be a power of two up to {}, not {}", max_alignment, alignment);
  }
}

/// The bytes of one layer's keys, or of its values.
std::size_t checked_piece_bytes(const BlockShape& shape) {
  for (const auto& [name, value] : {std::pair{"layers", shape.layers},
                                    {"outer", shape.outer},
                                    {"tokens", shape.tokens},
                                    {"inner", shape.inner},
                                    {"element_bytes", shape.element_bytes}}) {
    if (value == 0) refuse("{} must be at least 1", name);
  }
  check_region_count(product({shape.layers, shape.outer}));
  return product({shape.tokens, shape.inner, shape.element_bytes});
}

Layout pack(std::uint32_t blocks, const std::vector<std::size_t>& layer_offsets, std::size_t alignment) {
  check_alignment(alignment);
  std::vector<Region> regions;
  for (std::uint32_t layer = 0; layer + 1 < layer_offsets.size(); ++layer) {
    regions.push_back({layer, 0, layer_offsets[layer], round_up(layer_offsets.back(), alignment),
                       layer_offsets[layer + 1] - layer_offsets[layer]});
  }
  return {blocks, std::move(regions)};
}

void add_tensor_regions(std::uint32_t blocks, std::uint32_t layer, const TensorShape& tensor,
                        std::vector<Region>& regions) {
  const std::size_t rank = tensor.sizes.size();
  if (tensor.strides.size() != rank) refuse("layer {} has {} sizes but {} strides", layer, rank, tensor.strides.size());
  if (tensor.block_axis >= rank) refuse("layer {} has no axis {} to count blocks", layer, tensor.block_axis);
  if (tensor.element_bytes == 0 || std::ranges::count(tensor.sizes, 0U)) refuse("layer {} is empty", layer);
  if (tensor.sizes[tensor.block_axis] % blocks) {
    refuse("axis {} of layer {} has size {}, which is not a multiple of the {} blocks", tensor.block_axis, layer,
           tensor.sizes[tensor.block_axis], blocks);
  }
  const std::size_t parts = tensor.sizes[tensor.block_axis] / blocks;
  const std::size_t block_stride = product({tensor.strides[tensor.block_axis], parts, tensor.element_bytes});

  std::vector<std::pair<std::size_t, std::size_t>> axes;  // stride in bytes and size, within one block
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const std::size_t size = axis == tensor.block_axis ? parts : tensor.sizes[axis];
    if (size > 1) axes.emplace_back(product({tensor.strides[axis], tensor.element_bytes}), size);
  }
  std::ranges::sort(axes);

  std::size_t length = tensor.element_bytes;
  std::vector<std::size_t> offsets{0};
  for (const auto& [stride, size] : axes) {
    const std::size_t extent = product({stride, size});
    if (stride == length && offsets.size() == 1) {
      length = extent;
      continue;
    }
    const std::size_t inner = offsets.size();
    check_region_count(regions.size() + product({inner, size}));
    for (std::size_t step = 1; step < size; ++step) {
      for (std::size_t i = 0; i < inner; ++i) offsets.push_back(offsets[i] + step * stride);
    }
  }
  std::ranges::sort(offsets);
  for (const std::size_t offset : offsets) regions.push_back({layer, layer, offset, block_stride, length});
}

std::size_t end_of(const Region& region, std::uint32_t blocks) {
  return region.offset + product({region.block_stride, blocks - 1}) + region.length;
}

/// Regions whose spans interleave must share a stride, and take different parts of it.
void check_interleaved(std::span<Region> group, std::uint32_t blocks) {
  if (group.size() == 1) return;
  const std::size_t stride = group.front().block_stride, origin = group.front().offset;
  const auto overlap = [](const Region& a, const Region& b) {
    refuse("regions of layers {} and {} overlap in buffer {}", a.layer, b.layer, a.buffer);
  };
  if (blocks == 1) overlap(group[0], group[1]);
  for (Region& region : group) {
    if (region.block_stride != stride) {
      refuse("regions of layers {} and {} interleave with different block strides", group.front().layer, region.layer);
    }
    region.offset = (region.offset - origin) % stride;
  }
  std::ranges::sort(group, {}, &Region::offset);
  for (std::size_t i = 0; i < group.size(); ++i) {
    const std::size_t next = (i + 1) % group.size();
    if (group[i].offset + group[i].length > (next ? group[next].offset : stride)) overlap(group[i], group[next]);
  }
}

void check_no_overlap(std::vector<Region> regions, std::uint32_t blocks) {
  std::ranges::sort(regions, {}, [](const Region& region) { return std::tuple(region.buffer, region.offset); });
  for (std::size_t first = 0, last = 0; first < regions.size(); first = last) {
    std::size_t end = end_of(regions[last++], blocks);
    while (last < regions.size() && regions[last].buffer == regions[first].buffer && regions[last].offset < end) {
      end = std::max(end, end_of(regions[last++], blocks));
    }
    check_interleaved(std::span(regions).subspan(first, last - first), blocks);
  }
}

}  // namespace

Layout::Layout(std::uint32_t blocks, std::vector<Region> regions) : blocks_(blocks), regions_(std::move(regions)) {
  if (blocks == 0) refuse("there must be at least 1 block");
  if (regions_.empty()) refuse("a block needs at least 1 region");
  check_region_count(regions_.size());
  std::size_t content = 0;
  for (const Region& region : regions_) {
    if (region.layer == layer_offsets_.size()) layer_offsets_.push_back(content);
    if (std::size_t{region.layer} + 1 != layer_offsets_.size()) {
      refuse("regions must be listed layer by layer from 0, but layer {} is out of turn", region.layer);
    }
    if (region.length == 0) refuse("a region of layer {} is empty", region.layer);
    if (region.length > max_block_bytes - content) refuse("a block is larger than {} bytes", max_block_bytes);
    if (region.offset > max_bytes) refuse("the sizes overflow");
    if (blocks > 1 && region.block_stride < region.length) {
      refuse("blocks overlap in layer {}: a region of {} bytes has a block stride of {}", region.layer, region.length,
             region.block_stride);
    }
    if (region.buffer >= regions_.size()) refuse("buffers must be numbered from 0 without gaps");
    content += region.length;
    if (region.buffer >= buffer_bytes_.size()) buffer_bytes_.resize(region.buffer + 1);
    buffer_bytes_[region.buffer] = std::max(buffer_bytes_[region.buffer], end_of(region, blocks));
  }
  layer_offsets_.push_back(content);
  if (std::ranges::count(buffer_bytes_, 0U)) refuse("buffers must be numbered from 0 without gaps");
  check_no_overlap(regions_, blocks);
}

Layout Layout::contiguous(std::uint32_t blocks, const BlockShape& shape, std::size_t alignment) {
  const std::size_t piece_bytes = checked_piece_bytes(shape);
  std::vector<std::size_t> layer_offsets;
  for (std::size_t layer = 0; layer <= shape.layers; ++layer) {
    layer_offsets.push_back(product({layer, shape.outer, piece_bytes}));
  }
  return pack(blocks, layer_offsets, alignment);
}

Layout Layout::per_layer(std::uint32_t blocks, const BlockShape& shape, LayerOrder order, std::size_t alignment) {
  check_alignment(alignment);
  const std::size_t length = checked_piece_bytes(shape), padded = round_up(length, alignment);
  const bool outer_first = order == LayerOrder::outer_first;
  const std::size_t outer_stride = outer_first ? product({padded, blocks}) : padded;
  const std::size_t block_stride = outer_first ? padded : product({padded, shape.outer});
  std::vector<Region> regions;
  for (std::uint32_t layer = 0; layer < shape.layers; ++layer) {
    for (std::uint32_t outer = 0; outer < shape.outer; ++outer) {
      regions.push_back({layer, layer, product({outer, outer_stride}), block_stride, length});
    }
  }
  return {blocks, std::move(regions)};
}

Layout Layout::of_tensors(std::uint32_t blocks, std::span<const TensorShape> layers) {
  if (blocks == 0) refuse("there must be at least 1 block");
  std::vector<Region> regions;
  for (std::uint32_t layer = 0; layer < layers.size(); ++layer)
    add_tensor_regions(blocks, layer, layers[layer], regions);
  return {blocks, std::move(regions)};
}

Layout Layout::packed(std::uint32_t blocks, std::size_t alignment) const {
  return pack(blocks, layer_offsets_, alignment);
}

}  // namespace kvatlas::gpu
