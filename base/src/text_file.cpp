#include "base/text_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>
#include <vector>

#include "base/decode_error.hpp"
#include "byte_stream.hpp"

namespace kvatlas {
namespace {

using namespace std::string_view_literals;

/// A stream whose next bytes can be looked at before they are taken.
class Lookahead final : public ByteStream {
 public:
  explicit Lookahead(std::shared_ptr<ByteStream> from) : from_(std::move(from)), buffer_(1U << 16) {}

  /// At least `count` bytes, unless the input ends first.
  std::string_view peek(std::size_t count) {
    while (end_ - begin_ < count) {
      std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
      end_ -= std::exchange(begin_, 0);
      const std::size_t got = from_->read(std::span(buffer_).subspan(end_));
      if (got == 0) break;
      end_ += got;
    }
    return {buffer_.data() + begin_, end_ - begin_};
  }

  void take(std::size_t count) { begin_ += count; }

  std::size_t read(std::span<char> out) override {
    if (begin_ == end_) return from_->read(out);
    const std::size_t count = peek(0).copy(out.data(), out.size());
    take(count);
    return count;
  }

  bool cut_short() const override { return from_->cut_short(); }

 private:
  std::shared_ptr<ByteStream> from_;
  std::vector<char> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

/// Reads any number of compressed frames in a row. Text that came out before an error is delivered before the error.
class Decompressor : public ByteStream {
 public:
  Decompressor(std::unique_ptr<Lookahead> from, std::string name) : from_(std::move(from)), name_(std::move(name)) {}

  std::size_t read(std::span<char> out) final {
    while (error_.empty()) {
      // Output that did not fit last time must not wait for input that a pipe has yet to send.
      const bool draining = std::exchange(filled_output_, false);
      const std::string_view in = from_->peek(draining ? 0 : 1);
      if (in.empty() && !draining) return 0;
      const Step step = decompress(in, out);
      from_->take(step.taken);
      error_ = step.error;
      if (step.taken + step.written > 0) in_frame_ = !step.frame_ended;
      filled_output_ = step.written == out.size();
      if (step.written > 0) return step.written;
    }
    throw DecodeError(
        fmt::format("{}: the compressed data is damaged ({}), so the rest cannot be read", name_, error_));
  }

  bool cut_short() const final { return in_frame_; }

 protected:
  struct Step {
    std::size_t taken = 0;
    std::size_t written = 0;
    bool frame_ended = false;
    std::string error;
  };
  virtual Step decompress(std::string_view in, std::span<char> out) = 0;

 private:
  std::unique_ptr<Lookahead> from_;
  std::string name_;
  std::string error_;
  bool in_frame_ = false;
  bool filled_output_ = false;
};

class Gzip final : public Decompressor {
 public:
  Gzip(std::unique_ptr<Lookahead> from, std::string name) : Decompressor(std::move(from), std::move(name)) {
    constexpr int gzip_only = 16;
    if (inflateInit2(&stream_, gzip_only + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

 private:
  Step decompress(std::string_view in, std::span<char> out) override {
    const auto room = static_cast<uInt>(std::min<std::size_t>(out.size(), 1U << 30));
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(in.data()));
    stream_.avail_in = static_cast<uInt>(in.size());
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = room;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    Step step{in.size() - stream_.avail_in, room - stream_.avail_out, status == Z_STREAM_END};
    if (step.frame_ended) {
      inflateReset(&stream_);
    } else if (status != Z_OK && status != Z_BUF_ERROR) {
      step.error = stream_.msg != nullptr ? stream_.msg : zError(status);
    }
    return step;
  }

  z_stream stream_{};
};

class Zstd final : public Decompressor {
 public:
  Zstd(std::unique_ptr<Lookahead> from, std::string name) : Decompressor(std::move(from), std::move(name)) {
    if (!context_) throw std::bad_alloc();
  }

 private:
  Step decompress(std::string_view in, std::span<char> out) override {
    ZSTD_inBuffer input{in.data(), in.size(), 0};
    ZSTD_outBuffer output{out.data(), out.size(), 0};
    const std::size_t status = ZSTD_decompressStream(context_.get(), &output, &input);
    return {input.pos, output.pos, status == 0, ZSTD_isError(status) != 0 ? ZSTD_getErrorName(status) : ""};
  }

  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

/// What a redirection in Windows PowerShell writes.
class Utf16 final : public ByteStream {
 public:
  Utf16(std::unique_ptr<Lookahead> from, const std::string& name)
      : from_(std::move(from)), converter_(iconv_open("UTF-8", "UTF-16")) {
    if (reinterpret_cast<std::intptr_t>(converter_) == -1) {
      throw DecodeError(fmt::format("{} is UTF-16, which this system cannot convert; save it as UTF-8", name));
    }
  }
  ~Utf16() override { iconv_close(converter_); }

  std::size_t read(std::span<char> out) override {
    for (std::size_t wanted = 2;;) {
      const std::string_view in = from_->peek(wanted);
      if (in.size() < wanted) return 0;
      char* next_in = const_cast<char*>(in.data());
      char* next_out = out.data();
      std::size_t in_left = in.size();
      std::size_t out_left = out.size();
      errno = 0;
      iconv(converter_, &next_in, &in_left, &next_out, &out_left);
      const int error = errno;
      from_->take(in.size() - in_left);
      if (out_left < out.size()) return out.size() - out_left;
      if (error == EILSEQ) {
        from_->take(2);
        return "\uFFFD"sv.copy(out.data(), out.size());
      }
      wanted = in_left + 1;
    }
  }

  bool cut_short() const override { return from_->cut_short(); }

 private:
  std::unique_ptr<Lookahead> from_;
  iconv_t converter_;
};

std::system_error unreadable(int error, const std::string& name) {
  return {error, std::generic_category(), "cannot read " + name};
}

bool is_zstd(std::string_view head) {
  const bool skippable_frame = head.size() >= 4 && (head[0] & 0xF0) == 0x50 && head.substr(1, 3) == "\x2A\x4D\x18";
  return skippable_frame || head.starts_with("\x28\xB5\x2F\xFD");
}

}  // namespace

InputFile::InputFile(const std::string& path)
    : name_(path == "-" ? "standard input" : path),
      descriptor_(path == "-" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) throw unreadable(errno, name_);
  struct stat facts{};
  if (fstat(descriptor_, &facts) == 0 && S_ISREG(facts.st_mode)) size_bytes_ = facts.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

std::size_t InputFile::read(std::span<char> out) {
  ssize_t count = 0;
  while ((count = ::read(descriptor_, out.data(), out.size())) < 0) {
    if (errno != EINTR) throw unreadable(errno, name_);
  }
  read_bytes_ += count;
  return count;
}

std::optional<double> InputFile::progress() const {
  if (size_bytes_ == 0) return std::nullopt;
  return std::min(1.0, static_cast<double>(read_bytes_) / static_cast<double>(size_bytes_));
}

std::unique_ptr<ByteStream> open_text(const std::shared_ptr<InputFile>& file) {
  auto stream = std::make_unique<Lookahead>(file);
  std::string_view head = stream->peek(4);
  if (head.starts_with("\x1F\x8B")) {
    stream = std::make_unique<Lookahead>(std::make_unique<Gzip>(std::move(stream), file->name()));
  } else if (is_zstd(head)) {
    stream = std::make_unique<Lookahead>(std::make_unique<Zstd>(std::move(stream), file->name()));
  }
  for (const auto& [magic, tool] : {std::pair{"BZh"sv, "bzip2"sv}, {"\3757zX", "xz"}, {"PK\3\4", "zip"}}) {
    if (stream->peek(4).starts_with(magic)) {
      throw DecodeError(
          fmt::format("{} is compressed with {}; unpack it first, or use gzip or zstd", file->name(), tool));
    }
  }
  head = stream->peek(4);
  if (head.starts_with("\xFF\xFE") || head.starts_with("\xFE\xFF")) {
    return std::make_unique<Utf16>(std::move(stream), file->name());
  }
  return stream;
}

std::optional<std::string> read_text_file(const std::string& path, std::size_t max_bytes) {
  InputFile file(path == "-" ? "./-" : path);
  std::string text;
  std::array<char, 4096> chunk{};
  while (const std::size_t count = file.read(chunk)) {
    if (text.append(chunk.data(), count).size() > max_bytes) return std::nullopt;
  }
  return std::string(without_byte_order_mark(text));
}

}  // namespace kvatlas
