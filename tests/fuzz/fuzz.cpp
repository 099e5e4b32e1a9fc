#include "tests/fuzz/fuzz.hpp"

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "base/environment.hpp"
#include "tests/support/files.hpp"

namespace kvatlas::fuzz {
namespace {

constexpr std::string_view separator = "\n--\n";
const Target* chosen = nullptr;

struct BrokenProperty : std::exception {
  explicit BrokenProperty(const char* text) : property(text) {}
  const char* what() const noexcept override { return property; }
  const char* property;
};

}  // namespace

std::map<std::string, Target>& targets() {
  static std::map<std::string, Target> all;
  return all;
}

void require(bool holds, const char* property) {
  if (!holds) throw BrokenProperty(property);
}

std::vector<std::string> split(std::string_view input) {
  std::vector<std::string> messages;
  for (std::size_t end = 0; (end = input.find(separator)) != std::string_view::npos;) {
    messages.emplace_back(input.substr(0, end));
    input.remove_prefix(end + separator.size());
  }
  messages.emplace_back(input);
  return messages;
}

std::string join(const std::vector<std::string>& messages) {
  std::string input;
  for (const std::string& message : messages) (input += message) += separator;
  return input.substr(0, input.size() - separator.size());
}

ScratchFile::ScratchFile(std::string_view bytes) : path_(std::filesystem::temp_directory_path() / "kvatlas-XXXXXX") {
  const int descriptor = mkstemp(path_.data());
  require(write(descriptor, bytes.data(), bytes.size()) == std::ssize(bytes), "a scratch file can be written");
  close(descriptor);
}

ScratchFile::~ScratchFile() { unlink(path_.c_str()); }

}  // namespace kvatlas::fuzz

/// KVATLAS_FUZZ_TARGET names the target; without it, the names are listed. Seeds go to the folder KVATLAS_FUZZ_CORPUS.
extern "C" int LLVMFuzzerInitialize(int*, char***) {
  using namespace kvatlas;
  const auto found = fuzz::targets().find(environment_or("KVATLAS_FUZZ_TARGET"));
  if (found == fuzz::targets().end()) {
    for (const auto& [name, target] : fuzz::targets()) std::cout << name << '\n';
    std::exit(environment_or("KVATLAS_FUZZ_TARGET").empty() ? 0 : 2);
  }
  fuzz::chosen = &found->second;
  if (const std::string corpus = environment_or("KVATLAS_FUZZ_CORPUS"); !corpus.empty()) {
    int number = 0;
    for (const std::string& seed : fuzz::chosen->seeds())
      test::write_file(corpus + "/seed-" + std::to_string(++number), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  kvatlas::fuzz::chosen->run({reinterpret_cast<const char*>(data), size});
  return 0;
}
