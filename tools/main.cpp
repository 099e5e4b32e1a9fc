#include "tools/cli/command.hpp"

int main(int argc, char** argv) { return kvatlas::cli::run_program(argc, argv, KVATLAS_VERSION); }
