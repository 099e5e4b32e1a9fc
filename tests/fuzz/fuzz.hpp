// The fuzz targets: one for each decoder and file reader. `./run fuzz` drives them with libFuzzer, and the default
// tests run each on its seeds.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/decode_error.hpp"

namespace kvatlas::fuzz {

using Seeds = std::vector<std::string>;

struct Target {
  /// Says whether the input was accepted. It catches only the exceptions that its decoder promises.
  bool (*run)(std::string_view input);
  /// Valid inputs.
  Seeds (*seeds)();
};

std::map<std::string, Target>& targets();

struct Registration {
  Registration(const char* name, bool (*run)(std::string_view), Seeds (*seeds)()) { targets()[name] = {run, seeds}; }
};

/// Throws what no target catches.
void require(bool holds, const char* property);

template <typename Error = DecodeError, typename Decode>
bool accepts(Decode decode) {
  try {
    decode();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// For decoders with state, an input is several messages.
std::vector<std::string> split(std::string_view input);
std::string join(const std::vector<std::string>& messages);

/// A copy with exactly the 64 readable bytes after it that the JSON readers ask for.
class Padded {
 public:
  explicit Padded(std::string_view text) : bytes_(text.size() + 64) { text.copy(bytes_.data(), text.size()); }
  operator std::string_view() const { return {bytes_.data(), bytes_.size() - 64}; }

 private:
  std::vector<char> bytes_;
};

/// A private file with these bytes, for as long as this object lives.
class ScratchFile {
 public:
  explicit ScratchFile(std::string_view bytes);
  ~ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace kvatlas::fuzz
