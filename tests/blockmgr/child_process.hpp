#pragma once

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace kvatlas::test {

/// This test program again, running one hidden test case. It is killed with this object.
class ChildProcess {
 public:
  /// `variables` are NAME=value.
  ChildProcess(std::string test_case, std::vector<std::string> variables) {
    std::string program = std::filesystem::read_symlink("/proc/self/exe");
    std::vector<char*> arguments{program.data(), test_case.data(), nullptr};
    // A program for another processor cannot start by itself.
    if (char* emulator = std::getenv("KVATLAS_EMULATOR")) arguments.insert(arguments.begin(), emulator);
    std::vector<char*> environment;
    environment.reserve(variables.size() + 1);
    for (std::string& variable : variables) environment.push_back(variable.data());
    for (char** inherited = environ; *inherited != nullptr; ++inherited) environment.push_back(*inherited);
    environment.push_back(nullptr);
    if (posix_spawnp(&pid_, arguments.front(), nullptr, nullptr, arguments.data(), environment.data()) != 0) {
      throw std::runtime_error("cannot start a child process");
    }
  }
  ChildProcess(ChildProcess&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  ~ChildProcess() { kill(); }

  void kill() {
    if (pid_ == 0) return;
    ::kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

  void pause() const {
    ::kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }

  void resume() const { ::kill(pid_, SIGCONT); }

 private:
  pid_t pid_ = 0;
};

}  // namespace kvatlas::test
