// The layers beneath LineReader: a file, and the decoders that turn its bytes into UTF-8 text.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace kvatlas {

class ByteStream {
 public:
  virtual ~ByteStream() = default;
  /// Waits for at least one byte, and returns how many it wrote: 0 at the end. `out` has room for at least 4.
  virtual std::size_t read(std::span<char> out) = 0;
  /// Whether the input ended in the middle of a compressed frame.
  virtual bool cut_short() const { return false; }
};

class InputFile final : public ByteStream {
 public:
  /// "-" is standard input. This and read() throw std::system_error, naming the file.
  explicit InputFile(const std::string& path);
  ~InputFile() override;
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  std::size_t read(std::span<char> out) override;
  const std::string& name() const { return name_; }
  std::optional<double> progress() const;

 private:
  std::string name_;
  int descriptor_;
  std::uint64_t size_bytes_ = 0;
  std::uint64_t read_bytes_ = 0;
};

/// Reads the first bytes of `file` and stacks the decoders that they call for.
/// Throws DecodeError for a compression that is recognised but not supported.
std::unique_ptr<ByteStream> open_text(const std::shared_ptr<InputFile>& file);

}  // namespace kvatlas
