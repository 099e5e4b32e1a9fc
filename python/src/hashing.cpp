#include <fmt/core.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <utility>

#include "bindings.hpp"

namespace kvatlas::python {
namespace {

using Array = nb::ndarray<nb::ro>;

// Taking the GIL back can cost a whole switch interval, which is more than hashing this many tokens takes.
constexpr std::size_t max_tokens_with_gil = 1 << 15;

[[noreturn]] void refuse_token(std::size_t position) {
  throw std::invalid_argument(fmt::format("the token id at position {} is not from 0 to 4294967295", position));
}

template <typename Element>
void check_range(const Array& array) {
  if constexpr (std::is_signed_v<Element> || sizeof(Element) > sizeof(Token)) {
    const auto* values = static_cast<const Element*>(array.data());
    for (std::int64_t i = 0, size = array.shape_ptr()[0], stride = array.stride(0); i < size; ++i) {
      if (!std::in_range<Token>(values[i * stride])) refuse_token(i);
    }
  }
}

template <typename Element>
bool convert(const Array& array, std::vector<Token>& tokens) {
  if (array.dtype() != nb::dtype<Element>()) return false;
  check_range<Element>(array);
  tokens.resize(array.shape(0));
  const auto* values = static_cast<const Element*>(array.data());
  const std::int64_t stride = array.stride(0);
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) tokens[i] = static_cast<Token>(values[i * stride]);
  return true;
}

std::vector<Token> tokens_of_iterable(const Integers& integers) {
  std::vector<Token> tokens;
  tokens.reserve(nb::len_hint(integers));
  for (const nb::handle item : integers) {
    int overflow = 0;
    const long long value = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
    if (value == -1 && PyErr_Occurred()) throw nb::python_error();
    if (!std::in_range<Token>(value)) refuse_token(tokens.size());  // an overflow gives -1
    tokens.push_back(static_cast<Token>(value));
  }
  return tokens;
}

template <bool chained>
std::vector<std::uint64_t> hashes_of(const Integers& integers, std::int64_t block_size, const Text& lora_name,
                                     const Text& cache_salt) {
  const Tokens tokens(integers);
  std::optional<WithoutGil> released;
  if (tokens.span().size() > max_tokens_with_gil) released.emplace();
  const auto locals = local_hashes(tokens.span(), to_block_size(block_size), to_seed(lora_name, cache_salt));
  return chained ? to_numbers(sequence_hashes(locals)) : to_numbers(locals);
}

}  // namespace

Tokens::Tokens(const Integers& integers) {
  const auto copy = std::make_shared<std::vector<Token>>();
  Array array;
  if (nb::isinstance<nb::list>(integers) || !nb::try_cast(integers, array, false)) {
    *copy = tokens_of_iterable(integers);
  } else if (array.ndim() != 1) {
    throw std::invalid_argument(fmt::format("tokens must have 1 dimension, not {}", array.ndim()));
  } else if (array.device_type() != nb::device::cpu::value && array.device_type() != nb::device::cuda_host::value) {
    throw std::invalid_argument("tokens must be in host memory, not on a GPU");
  } else if (array.stride(0) == 1 && (array.dtype() == nb::dtype<Token>() || array.dtype() == nb::dtype<int>())) {
    if (array.dtype() == nb::dtype<int>()) check_range<int>(array);
    span_ = {static_cast<const Token*>(array.data()), array.shape(0)};
    owner_ = std::make_shared<Array>(std::move(array));
    return;
  } else if (!convert<std::int64_t>(array, *copy) && !convert<std::uint64_t>(array, *copy)) {
    *copy = tokens_of_iterable(integers);
  }
  span_ = *copy;
  owner_ = copy;
}

std::uint64_t to_hash(nb::handle integer) {
  const nb::object number = nb::steal(PyNumber_Index(integer.ptr()));
  if (!number.is_valid()) throw nb::python_error();
  if (std::uint64_t value = 0; nb::try_cast(number, value)) return value;
  if (std::int64_t value = 0; nb::try_cast(number, value)) return static_cast<std::uint64_t>(value);
  throw std::invalid_argument("a hash or a block's name must fit in 64 bits");
}

HashSeed to_seed(const Text& lora_name, const Text& cache_salt) {
  return hash_seed(lora_name.value_or(""), cache_salt.value_or(""));
}

std::uint32_t to_block_size(std::int64_t block_size) {
  if (block_size < 1 || block_size > max_block_size) {
    throw std::invalid_argument(fmt::format("block_size must be from 1 to {}, not {}", max_block_size, block_size));
  }
  return static_cast<std::uint32_t>(block_size);
}

std::chrono::milliseconds to_duration(double seconds) {
  constexpr double ten_years = 3e8;
  if (!(seconds >= 0)) throw std::invalid_argument(fmt::format("a timeout must be 0 or more seconds, not {}", seconds));
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(std::min(seconds, ten_years)));
}

void bind_hashing(nb::module_& module) {
  module.def("local_hashes", hashes_of<false>, "tokens"_a, "block_size"_a, "lora_name"_a = nb::none(),
             "cache_salt"_a = nb::none(), "The hash of each whole block's own tokens.");
  module.def("sequence_hashes", hashes_of<true>, "tokens"_a, "block_size"_a, "lora_name"_a = nb::none(),
             "cache_salt"_a = nb::none(), "The hash of each whole block together with every block before it.");
}

}  // namespace kvatlas::python
