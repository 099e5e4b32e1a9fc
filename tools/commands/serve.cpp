#include "tools/src/serve/serve.hpp"

namespace kvatlas {
namespace {

const cli::Registration registration(
    "serve", "Index the workers' caches and route requests", [](cli::Command& command) {
      auto& options = command.state<ServeOptions>();
      declare_serve_options(command, options);
      command.footer(
          "Each flag can also be set as KVATLAS_LIKE_THIS, or as like_this in the file.\n"
          "TIME is like 250ms, 30s or 5m, and SIZE like 4096 or 64MiB.\n\n"
          "Examples:\n"
          "  kvatlas serve --nats nats://127.0.0.1:4222\n"
          "  kvatlas serve --model qwen --workers a=http://10.0.0.1:8000+tcp://10.0.0.1:5557");
      command.run([&options, &command] {
        options.config_path = command.config_path();
        return serve(std::move(options));
      });
    });

}  // namespace
}  // namespace kvatlas
