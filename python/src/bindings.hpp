// What the files of the extension module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>
#include <kvatlas/events/event_sink.hpp>
#include <kvatlas/events/hashing.hpp>

#include <chrono>
#include <memory>
#include <stdexcept>

#include "fork.hpp"

namespace nb = nanobind;

namespace kvatlas::python {

using namespace nb::literals;

void bind_hashing(nb::module_& module);
void bind_events(nb::module_& module);
void bind_index(nb::module_& module);
void bind_tiers(nb::module_& module);
void bind_manager(nb::module_& module);
void bind_connector(nb::module_& module);

/// Releases the GIL for a scope. Use it in place of nanobind's guard, with which a daemon thread that is in one of our
/// calls when Python exits aborts the process.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Before 3.14, Python ends such a thread by unwinding it, which no destructor survives. Later ones do this.
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

/// Lets Ctrl-C end a wait. Call it without the GIL, and only if on_main_thread().
inline void run_signal_handlers() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Only the main thread runs signal handlers, and a daemon thread must not take the GIL while Python exits.
inline bool on_main_thread() {
  const nb::module_ threading = nb::module_::import_("threading");
  return threading.attr("current_thread")().is(threading.attr("main_thread")());
}

/// A Python object's share of a C++ object whose calls or destructor may wait, and so must run without the GIL.
/// Every method needs the GIL. A call that is under way keeps the object alive through close().
template <typename T>
class Held {
 public:
  explicit Held(std::shared_ptr<T> object) : object_(std::move(object)) {}
  Held(Held&&) noexcept = default;
  ~Held() { close(); }

  /// Says that the object cannot work without its threads, so that a forked child gets an error instead of a hang.
  void needs_threads(bool needs = true) { needs_threads_ = needs; }

  void close() {
    if (!birthplace_.is_this_process()) abandon(object_);
    if (auto last = std::move(object_)) {
      const WithoutGil released;
      last.reset();
    }
  }

  const std::shared_ptr<T>& share() const {
    if (!object_) throw std::invalid_argument("this object has been closed");
    if (needs_threads_ && !birthplace_.is_this_process()) {
      throw std::runtime_error("this object belongs to the process that this one was forked from; make a new one here");
    }
    return object_;
  }

  /// Runs `action` on the object without the GIL.
  template <typename Action>
  auto call(Action action) const {
    auto shared = share();
    const WithoutGil released;
    const auto kept = std::move(shared);  // so that it is dropped before the GIL is taken again
    return action(*kept);
  }

 private:
  std::shared_ptr<T> object_;
  Birthplace birthplace_;
  bool needs_threads_ = false;
};

/// Makes a T without the GIL.
template <typename T, typename... Args>
std::shared_ptr<T> make_released(Args&&... args) {
  const WithoutGil released;
  return std::make_shared<T>(std::forward<Args>(args)...);
}

/// Adds close(), and the methods of a context manager that calls it.
template <typename Class>
void make_closable(Class& type, const char* doc) {
  using Type = typename Class::Type;
  type.def("close", [](Type& self) { self.close(); }, doc);
  type.def(
      "__enter__", [](nb::handle self) { return nb::borrow(self); },
      nb::sig("def __enter__(self) -> typing_extensions.Self"));
  type.def(
      "__exit__", [](Type& self, const nb::args&) { self.close(); },
      nb::sig("def __exit__(self, *exception: object) -> None"));
}

/// The __repr__ of a plain record: its class and each of its properties.
inline nb::str repr_of_record(nb::handle self) {
  nb::list fields;
  for (const nb::handle name : self.type().attr("__dict__")) {
    if (nb::cast<std::string>(name).starts_with('_')) continue;
    fields.append(nb::str("{}={!r}").format(name, self.attr(name)));
  }
  return nb::str("{}({})").format(self.type().attr("__name__"), nb::str(", ").attr("join")(fields));
}

/// Where events go: a Publisher, or a source of an Index.
struct Sink : Held<EventSink> {
  Sink(std::shared_ptr<EventSink> sink, std::uint32_t block_size) : Held(std::move(sink)), block_size(block_size) {}

  std::uint32_t block_size;
};

inline bool is_anything(PyObject*) { return true; }

/// A Python or NumPy integer, not yet checked.
class Integer : public nb::object {
  NB_OBJECT_DEFAULT(Integer, object, "typing.SupportsIndex", is_anything)
};

/// A list, an array or a tensor of integers, not yet checked.
class Integers : public nb::object {
  NB_OBJECT_DEFAULT(Integers, object, "kvatlas._types.Integers", is_anything)
};

/// Token ids. Those of a contiguous 32-bit array are read in place. Made and destroyed with the GIL.
class Tokens {
 public:
  /// Throws for anything but integers from 0 to 2^32 - 1.
  explicit Tokens(const Integers& integers);

  std::span<const Token> span() const { return span_; }

 private:
  std::shared_ptr<const void> owner_;
  std::span<const Token> span_;
};

/// Takes signed and unsigned 64-bit integers alike.
std::uint64_t to_hash(nb::handle integer);

template <typename Hash>
std::vector<Hash> to_hashes(const Integers& integers) {
  std::vector<Hash> hashes;
  for (const nb::handle integer : integers) hashes.push_back(Hash{to_hash(integer)});
  return hashes;
}

/// Hashes or block ids as plain numbers.
template <typename Range>
std::vector<std::uint64_t> to_numbers(const Range& values) {
  std::vector<std::uint64_t> numbers;
  numbers.reserve(values.size());
  for (const auto value : values) numbers.push_back(static_cast<std::uint64_t>(value));
  return numbers;
}

using Text = std::optional<std::string>;

HashSeed to_seed(const Text& lora_name, const Text& cache_salt);
std::uint32_t to_block_size(std::int64_t block_size);
std::chrono::milliseconds to_duration(double seconds);

}  // namespace kvatlas::python
