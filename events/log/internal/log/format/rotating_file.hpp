// An output file that is set aside when it has grown or aged enough. It never replaces a file that holds anything.
//
// The newest data is always at the given path. For kv.jsonl the earlier files are kv.000001.jsonl, kv.000002.jsonl and
// so on. A path that ends in .gz or .zst is compressed, one frame a flush, so a crash loses only unflushed text.
// Not thread-safe. A method that fails throws std::runtime_error, naming the file.
#pragma once

#include <deque>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/time.hpp"

namespace kvatlas {

struct RotatingFileOptions {
  /// "-" is standard output, which like any pipe or device is never rotated.
  std::string path;
  /// Counts text before compression, without a file's preamble. For this limit and the next two, 0 means no limit.
  std::uint64_t rotate_bytes = std::uint64_t{1} << 30;
  Duration rotate_after{};
  /// How many of the files that this object sets aside are kept.
  std::size_t keep_files = 0;
  /// If a file already exists at the path, rotate it away instead of failing.
  bool resume = false;
  bool owner_only = false;
};

class RotatingFile {
 public:
  explicit RotatingFile(RotatingFileOptions options);
  /// Unflushed text is lost.
  ~RotatingFile();
  RotatingFile(const RotatingFile&) = delete;
  RotatingFile& operator=(const RotatingFile&) = delete;

  void write_line(std::string_view line);
  void flush();

  bool rotation_due(Time now) const;
  /// Sets the file aside and starts another.
  void rotate();
  /// Marks the text so far as the preamble, which does not count toward the limits. Otherwise a large preamble would
  /// make every new file due for rotation at once.
  void end_preamble(Time now);

 private:
  void open();
  std::filesystem::path set_aside();
  [[noreturn]] void fail(std::string_view action) const;

  const RotatingFileOptions options_;
  int descriptor_ = -1;
  bool regular_ = false;
  std::string buffer_;
  std::uint64_t counted_bytes_ = 0;
  Time started_;
  std::deque<std::filesystem::path> earlier_files_;
};

}  // namespace kvatlas
