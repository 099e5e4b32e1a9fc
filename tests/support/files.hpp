#pragma once

#include <string>

namespace kvatlas::test {

/// The full path of a file in the repository.
std::string source_path(const std::string& relative);

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& bytes);

/// A new folder, removed with all that it holds.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

}  // namespace kvatlas::test
