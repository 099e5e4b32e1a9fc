#include "tools/demo/child.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <thread>

#include "base/random.hpp"
#include "base/time.hpp"

namespace kvatlas::demo {
namespace {

[[noreturn]] void fail(const std::string& what) { throw std::system_error(errno, std::generic_category(), what); }

bool is_free(int port) {
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) fail("cannot open a socket");
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const bool bound = bind(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  close(probe);
  return bound;
}

}  // namespace

Child::Child(std::string name, std::vector<std::string> words) : name_(std::move(name)) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  std::vector<char*> variables;
  for (char** variable = environ; *variable; ++variable) {
    if (!std::string_view(*variable).starts_with("KVATLAS_")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);

  output_ = memfd_create("output", MFD_CLOEXEC);
  if (output_ < 0) fail("cannot start " + name_);
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ < 0) {
    close(output_);
    fail("cannot start " + name_);
  }
  if (pid_ > 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  setpgid(0, 0);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(output_, STDOUT_FILENO);
  dup2(output_, STDERR_FILENO);
  execve(arguments[0], arguments.data(), variables.data());
  _exit(127);
}

Child::~Child() {
  if (!ended()) kill(pid_, SIGTERM);
  const auto deadline = Clock::now() + std::chrono::seconds(5);
  while (!ended()) {
    if (Clock::now() > deadline) kill(pid_, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  close(output_);
}

bool Child::ended() {
  if (pid_ > 0 && waitpid(pid_, nullptr, WNOHANG) != 0) pid_ = 0;
  return pid_ == 0;
}

void Child::check_running() {
  if (!ended()) return;
  constexpr off_t shown_bytes = 2000;
  std::string last(shown_bytes, '\0');
  const off_t start = std::max<off_t>(lseek(output_, 0, SEEK_END) - shown_bytes, 0);
  last.resize(std::max<ssize_t>(pread(output_, last.data(), last.size(), start), 0));
  throw std::runtime_error(fmt::format("{} stopped. Its last output:\n{}", name_, last));
}

std::vector<int> free_ports(std::size_t count) {
  // Below the ports that the kernel gives to outgoing connections, one of which could take a port before its server.
  constexpr int first = 10000;
  constexpr int range = 22000;
  const int start = static_cast<int>(random_word() % range);
  std::vector<int> ports;
  for (int step = 0; step < range && ports.size() < count; ++step) {
    if (const int port = first + (start + step) % range; is_free(port)) ports.push_back(port);
  }
  if (ports.size() < count) throw std::runtime_error("there are too few free ports on 127.0.0.1");
  return ports;
}

}  // namespace kvatlas::demo
