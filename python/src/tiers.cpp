#include "tiers.hpp"

#include <fmt/core.h>
#include <kvatlas/blockmgr/leader.hpp>

#include <algorithm>
#include <numeric>

#include "gpu/driver.hpp"

namespace kvatlas::python {
namespace {

using Tensor = nb::ndarray<>;

class Path : public nb::object {
  NB_OBJECT_DEFAULT(Path, object, "str | os.PathLike[str]", is_anything)
};

std::string text_of(const Path& path) {
  return nb::cast<std::string>(nb::module_::import_("os").attr("fsdecode")(path));
}

std::string format_of(nb::dlpack::dtype dtype) { return fmt::format("type {}/{}", dtype.code, dtype.bits); }

/// The type, and each axis of one block with its size, in the order of memory. The number of blocks plays no part.
std::string format_of(const Tensor& tensor, std::uint32_t blocks, std::size_t block_axis) {
  std::vector<std::size_t> axes(tensor.ndim());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater(), [&](std::size_t axis) { return tensor.stride(axis); });
  std::string format = format_of(tensor.dtype());
  for (const std::size_t axis : axes) {
    const std::size_t size = tensor.shape(axis) / (axis == block_axis ? blocks : 1);
    if (size > 1) format += fmt::format(" {}={}", axis, size);
  }
  return format;
}

BlockMemory allocate_memory(std::uint32_t blocks, std::uint32_t layers, std::uint32_t outer, std::uint32_t tokens,
                            std::uint32_t inner, std::uint8_t dtype_code, std::uint8_t bits,
                            std::optional<int> device) {
  const auto layout = gpu::Layout::contiguous(blocks, {layers, outer, tokens, inner, bits / 8U});
  auto storage = [&] {
    const WithoutGil released;
    return gpu::Storage::allocate(device ? gpu::Memory::device : gpu::Memory::ordinary, layout, device.value_or(0));
  }();
  const nb::dlpack::dtype dtype{dtype_code, bits, 1};
  return {Held(std::move(storage)),
          dtype,
          {outer, tokens, inner},
          fmt::format("{} {} {} {}", format_of(dtype), outer, tokens, inner)};
}

gpu::Memory memory_of(const Tensor& tensor) {
  if (tensor.device_type() == nb::device::cuda::value) return gpu::Memory::device;
  if (tensor.device_type() == nb::device::cpu::value || tensor.device_type() == nb::device::cuda_host::value) {
    return gpu::Memory::ordinary;
  }
  throw std::invalid_argument("tensors must be on the CPU or on a CUDA device");
}

BlockMemory borrow_memory(const nb::typed<nb::iterable, nb::object>& layers, std::uint32_t blocks,
                          std::size_t block_axis) {
  const auto tensors = std::make_shared<std::vector<Tensor>>();
  std::vector<gpu::TensorShape> shapes;
  for (const nb::handle layer : layers) {
    // Without conversion, since a converted copy would not be the engine's memory.
    Tensor& tensor = tensors->emplace_back();
    if (!nb::try_cast(layer, tensor, false)) {
      throw nb::type_error(
          fmt::format("layer {} is not a writable tensor that DLPack can export", shapes.size()).c_str());
    }
    if (memory_of(tensor) != memory_of(tensors->front()))
      throw std::invalid_argument("the layers are on different devices");
    const std::span strides(tensor.stride_ptr(), tensor.ndim());
    if (std::ranges::any_of(strides, [](std::int64_t stride) { return stride < 0; })) {
      throw std::invalid_argument(fmt::format("layer {} has a negative stride", shapes.size()));
    }
    shapes.push_back({{tensor.shape_ptr(), tensor.shape_ptr() + tensor.ndim()},
                      {strides.begin(), strides.end()},
                      tensor.itemsize(),
                      block_axis});
  }
  const auto layout = gpu::Layout::of_tensors(blocks, shapes);
  const Tensor& first = tensors->front();
  const std::size_t layer_bytes = layout.layer_offsets()[1];
  std::vector<std::size_t> layer_shape{layer_bytes / first.itemsize()};
  std::vector<std::span<std::byte>> buffers;
  std::string format;
  for (std::size_t i = 0; i < tensors->size(); ++i) {
    format += format_of((*tensors)[i], blocks, block_axis) + ";";
    buffers.emplace_back(static_cast<std::byte*>((*tensors)[i].data()), layout.buffer_bytes()[i]);
    if (layout.layer_offsets()[i + 1] != (i + 1) * layer_bytes || (*tensors)[i].dtype() != first.dtype())
      layer_shape.clear();
  }
  auto storage = [&, memory = memory_of(first)] {
    const WithoutGil released;
    return gpu::Storage::borrow(memory, layout, buffers, tensors);
  }();
  return {Held(std::move(storage)), first.dtype(), layer_shape, format};
}

bool is_packed(const gpu::Layout& layout) {
  return std::ranges::all_of(layout.regions(), [&](const gpu::Region& region) {
    return region.buffer == 0 && region.offset == layout.layer_offsets()[region.layer] &&
           region.offset + region.length == layout.layer_offsets()[region.layer + 1];
  });
}

/// All blocks, one block, or one layer of a block, as an object that speaks DLPack and keeps `owner` alive.
nb::object view(const BlockMemory& self, std::optional<std::uint32_t> block, std::optional<std::uint32_t> layer,
                bool writable, nb::handle owner) {
  const gpu::Storage& storage = *self.storage.share();
  const gpu::Layout& layout = storage.layout();
  if (self.layer_shape.empty() || !is_packed(layout)) {
    throw nb::buffer_error("these blocks are not contiguous arrays of equal layers; use the tensors that were lent");
  }
  std::vector<std::size_t> shape;
  if (!block) shape.push_back(layout.blocks());
  if (!layer) shape.push_back(layout.layers());
  shape.insert(shape.end(), self.layer_shape.begin(), self.layer_shape.end());
  if (!block && layout.buffer_bytes()[0] != layout.blocks() * layout.block_bytes()) {
    throw nb::buffer_error("there is padding between these blocks; use the tensors that were lent");
  }
  void* data = storage.region(block.value_or(0), layer.value_or(0)).data();
  const bool on_gpu = storage.memory() == gpu::Memory::device;
  const auto make = [&]<typename... Traits>() {
    return nb::cast(nb::ndarray<nb::array_api, Traits...>(data, shape.size(), shape.data(), owner, nullptr, self.dtype,
                                                          on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
                                                          on_gpu ? storage.device() : 0));
  };
  return writable ? make.operator()<>() : make.operator()<nb::ro>();
}

void order_streams(std::uintptr_t first, std::uintptr_t second, int device) {
  const gpu::Fence fence(gpu::Stream{first}, device);
  if (fence.event()) fence.event()->order_before(gpu::Stream{second});
}

TierOptions with_format_of(const BlockMemory& cache, TierOptions tiers) {
  tiers.format += "\n" + cache.format;
  return tiers;
}

struct Worker : Tiers {
  Worker(const BlockMemory& cache, const TierOptions& tiers, std::uint32_t rank, std::uint32_t ranks,
         const std::string& leader, const std::string& group)
      : Tiers(make_released<TierWorker>(TierWorkerOptions{.device = cache.storage.share(),
                                                          .tiers = with_format_of(cache, tiers),
                                                          .rank = rank,
                                                          .ranks = ranks,
                                                          .leader = leader,
                                                          .group = group})),
        dtype(cache.dtype),
        layer_shape(cache.layer_shape) {
    needs_threads(has_lower_tiers());
  }

  TierWorker& worker() const { return static_cast<TierWorker&>(*share()); }

  nb::dlpack::dtype dtype;
  std::vector<std::size_t> layer_shape;
};

struct Leader : Tiers {
  Leader(const std::string& address, std::uint32_t ranks, const std::string& group, double start_timeout,
         double timeout)
      : Tiers(make_released<TierLeader>(
            TierLeaderOptions{.address = address,
                              .ranks = ranks,
                              .group = group,
                              .start_timeout = to_duration(start_timeout),
                              .timeout = to_duration(timeout),
                              .while_waiting = on_main_thread() ? run_signal_handlers : nullptr})) {
    needs_threads();
  }
};

void bind_memory(nb::module_& module) {
  nb::class_<BlockMemory>(module, "BlockMemory")
      .def_static("allocate", allocate_memory, "blocks"_a, "layers"_a, "outer"_a, "tokens"_a, "inner"_a, "dtype_code"_a,
                  "bits"_a, "device"_a.none())
      .def_static("borrow", borrow_memory, "layers"_a, "blocks"_a, "block_axis"_a)
      .def("view", view, "block"_a.none(), "layer"_a.none(), "writable"_a, "owner"_a)
      .def_prop_ro("blocks", [](const BlockMemory& self) { return self.storage.share()->layout().blocks(); })
      .def_prop_ro("layers", [](const BlockMemory& self) { return self.storage.share()->layout().layers(); })
      .def_prop_ro("block_bytes", [](const BlockMemory& self) { return self.storage.share()->layout().block_bytes(); })
      .def_prop_ro("gpu", [](const BlockMemory& self) {
        const gpu::Storage& storage = *self.storage.share();
        return storage.memory() == gpu::Memory::device ? std::optional(storage.device()) : std::nullopt;
      });
  module.def("order_streams", order_streams, "first"_a, "second"_a, "device"_a);
  module.def("why_no_gpu", gpu::why_no_gpu, nb::call_guard<WithoutGil>(),
             "Empty if a GPU can be used, and otherwise the reason.");
}

void bind_tier_options(nb::module_& module) {
  using Blocks = std::optional<std::uint32_t>;
  using Gigabytes = std::optional<double>;
  nb::class_<TierOptions>(module, "TierOptions",
                          "The sizes of the host and disk tiers, what their bytes mean, and how peers reach them.")
      .def(
          "__init__",
          [](TierOptions* self, Blocks host_blocks, Gigabytes host_gb, Blocks disk_blocks, Gigabytes disk_gb,
             const std::optional<Path>& disk_dir, std::optional<bool> direct_io, const Text& model,
             const Text& revision, const std::string& format, const Text& peer_listen, const Text& fleet_key,
             std::optional<bool> peer_tls, const std::optional<Path>& nixl_library) {
            auto options = TierOptions::from_environment();
            if (host_blocks || host_gb) options.host = {host_blocks.value_or(0), host_gb.value_or(0)};
            if (disk_blocks || disk_gb) options.disk = {disk_blocks.value_or(0), disk_gb.value_or(0)};
            if (disk_dir) options.disk_dir = text_of(*disk_dir);
            options.direct_io = direct_io.value_or(options.direct_io);
            options.model = model.value_or(options.model);
            options.revision = revision.value_or(options.revision);
            options.format = format;
            PeerOptions& peers = options.peers;
            peers = {peer_listen.value_or(peers.listen), fleet_key.value_or(peers.key), peer_tls.value_or(peers.tls),
                     nixl_library ? text_of(*nixl_library) : peers.nixl_library};
            new (self) TierOptions(std::move(options));
          },
          nb::kw_only(), "host_blocks"_a = nb::none(), "host_gb"_a = nb::none(), "disk_blocks"_a = nb::none(),
          "disk_gb"_a = nb::none(), "disk_dir"_a = nb::none(), "direct_io"_a = nb::none(), "model"_a = nb::none(),
          "revision"_a = nb::none(), "format"_a = "", "peer_listen"_a = nb::none(), "fleet_key"_a = nb::none(),
          "peer_tls"_a = nb::none(), "nixl_library"_a = nb::none(),
          "An argument that is None comes from its KVATLAS_* environment variable.");
}

}  // namespace

void bind_tiers(nb::module_& module) {
  bind_memory(module);
  bind_tier_options(module);

  nb::class_<Tiers> tiers(module, "TierStorage", "The bytes behind a block manager's tiers.");
  tiers.def(
      "capacity", [](const Tiers& self, Tier tier) { return self.share()->capacity(tier); }, "tier"_a,
      "The blocks that a tier can hold; 0 if it is absent.");
  make_closable(tiers, "Lets go of the tiers. A BlockManager that uses them keeps them until it is closed.");

  nb::class_<Worker, Tiers>(module, "Worker")
      .def(nb::init<const BlockMemory&, const TierOptions&, std::uint32_t, std::uint32_t, const std::string&,
                    const std::string&>(),
           "cache"_a, "tiers"_a, "rank"_a, "ranks"_a, "leader"_a, "group"_a)
      .def(
          "_set_compute_stream",
          [](const Worker& self, std::uintptr_t stream) { self.worker().set_compute_stream(gpu::Stream{stream}); },
          "stream"_a)
      .def("_host", [](const Worker& self) -> std::optional<BlockMemory> {
        auto host = self.worker().host();
        if (!host) return std::nullopt;
        return BlockMemory{Held(std::move(host)), self.dtype, self.layer_shape};
      });

  nb::class_<Leader, Tiers>(module, "Leader", "The tiers of a tensor-parallel group, with a Worker in each rank.")
      .def(nb::init<const std::string&, std::uint32_t, const std::string&, double, double>(), "address"_a,
           nb::kw_only(), "ranks"_a, "group"_a = "", "start_timeout"_a = 600.0, "timeout"_a = 30.0,
           "Listens at ipc://PATH or tcp://HOST:PORT, and waits for the workers.");
}

}  // namespace kvatlas::python
