// Streams the lines of a text file or of standard input, in bounded memory.
//
// gzip, zstd and UTF-16 are recognised by their first bytes. Byte-order marks, CRLF and blank lines make no difference.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

class ByteStream;
class InputFile;

struct Line {
  /// Without surrounding white space. Valid until the next read, and followed by LineReader::padding readable bytes.
  std::string_view text;
  /// From 1, counting blank lines.
  std::uint64_t number = 0;
  /// The input ended without a line break. If the text does not parse, its writer was probably interrupted.
  bool unterminated = false;
  /// The line was longer than the reader's limit and was skipped, so `text` is empty.
  bool too_long = false;
};

class LineReader {
 public:
  static constexpr std::size_t default_max_line_bytes = std::size_t{256} << 20;
  /// What simdjson needs to parse a line in place.
  static constexpr std::size_t padding = 64;

  /// "-" is standard input. Throws std::runtime_error if the file cannot be opened.
  explicit LineReader(const std::string& path, std::size_t max_line_bytes = default_max_line_bytes);
  ~LineReader();

  /// The next line that is not blank, or nothing at the end. Throws std::runtime_error if reading fails, or DecodeError
  /// for damaged compressed data, after the lines before the damage. Both texts name the file.
  std::optional<Line> next();

  /// The path, or "standard input".
  const std::string& name() const;
  /// Whether compressed data ended in the middle of a frame. Known once next() has returned nothing.
  bool cut_short() const;
  /// The share of the file that has been read, from 0 to 1; nothing for a pipe.
  std::optional<double> progress() const;

 private:
  void fill();

  const std::size_t max_line_bytes_;
  std::shared_ptr<InputFile> file_;
  std::unique_ptr<ByteStream> text_;
  std::vector<char> buffer_;
  // The bytes from begin_ to end_ are unread, and those before scanned_ hold no line break.
  std::size_t begin_ = 0;
  std::size_t scanned_ = 0;
  std::size_t end_ = 0;
  std::uint64_t line_number_ = 0;
  bool ended_ = false;
  bool has_line_feeds_ = false;
};

}  // namespace kvatlas
