#include "base/line_reader.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text_file.hpp"
#include "byte_stream.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t read_bytes = 1U << 16;

}  // namespace

LineReader::LineReader(const std::string& path, std::size_t max_line_bytes)
    : max_line_bytes_(max_line_bytes), file_(std::make_shared<InputFile>(path)), buffer_(2 * read_bytes + padding) {}

LineReader::~LineReader() = default;

void LineReader::fill() {
  if (begin_ > 0) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  scanned_ -= begin_;
  end_ -= std::exchange(begin_, 0);
  if (buffer_.size() < end_ + read_bytes + padding) buffer_.resize(end_ + read_bytes + padding);
  if (!text_) text_ = open_text(file_);
  const std::size_t count = text_->read({buffer_.data() + end_, read_bytes});
  end_ += count;
  ended_ = count == 0;

  // Until a line feed shows otherwise, the file may be one whose lines end in CR alone. The last byte is left for the
  // next time, since a line feed may follow it.
  if (has_line_feeds_ || count == 0) return;
  has_line_feeds_ = std::memchr(buffer_.data() + end_ - count, '\n', count) != nullptr;
  if (has_line_feeds_) return;
  if (scanned_ > 0) --scanned_;
  std::replace(buffer_.data() + scanned_, buffer_.data() + end_ - 1, '\r', '\n');
}

std::optional<Line> LineReader::next() {
  for (bool too_long = false;;) {
    const auto* line_break = static_cast<const char*>(std::memchr(buffer_.data() + scanned_, '\n', end_ - scanned_));
    scanned_ = line_break != nullptr ? line_break - buffer_.data() : end_;
    if (scanned_ - begin_ > max_line_bytes_) too_long = true;
    if (too_long) begin_ = scanned_;
    if (line_break == nullptr && !ended_) {
      fill();
      continue;
    }
    // Files that were joined with cat have a byte-order mark in the middle, so any line may start with one.
    const std::string_view text = trimmed(without_byte_order_mark({buffer_.data() + begin_, scanned_ - begin_}));
    const Line line{text, ++line_number_, line_break == nullptr, too_long};
    begin_ = scanned_ = std::min(scanned_ + 1, end_);
    if (too_long || !line.text.empty()) return line;
    if (line.unterminated) return std::nullopt;
  }
}

const std::string& LineReader::name() const { return file_->name(); }
bool LineReader::cut_short() const { return text_ && text_->cut_short(); }
std::optional<double> LineReader::progress() const { return file_->progress(); }

}  // namespace kvatlas
