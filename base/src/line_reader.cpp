#include "base/line_reader.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "byte_stream.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t read_bytes = 1U << 16;

std::string_view trimmed(std::string_view text) {
  // Files that were joined with cat have a byte-order mark in the middle.
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  constexpr const char* space = " \t\r";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

}  // namespace

LineReader::LineReader(const std::string& path, std::size_t max_line_bytes)
    : max_line_bytes_(max_line_bytes), file_(std::make_unique<InputFile>(path)), buffer_(2 * read_bytes + padding) {}

LineReader::~LineReader() = default;

void LineReader::fill() {
  if (begin_ > 0) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  scanned_ -= begin_;
  end_ -= std::exchange(begin_, 0);
  if (buffer_.size() < end_ + read_bytes + padding) buffer_.resize(end_ + read_bytes + padding);
  if (!text_) text_ = open_text(*file_);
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
    const Line line{trimmed({buffer_.data() + begin_, scanned_ - begin_}), ++line_number_, line_break == nullptr,
                    too_long};
    begin_ = scanned_ = std::min(scanned_ + 1, end_);
    if (too_long || !line.text.empty()) return line;
    if (line.unterminated) return std::nullopt;
  }
}

const std::string& LineReader::name() const { return file_->name(); }
bool LineReader::cut_short() const { return text_ && text_->cut_short(); }
std::optional<double> LineReader::progress() const { return file_->progress(); }

}  // namespace kvatlas
