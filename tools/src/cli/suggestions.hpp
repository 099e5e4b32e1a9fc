// Guesses what a mistyped flag, command, setting or environment variable was meant to be.
#pragma once

#include <string>
#include <vector>

namespace kvatlas::cli {

/// Such as "; did you mean --listen?", or empty if none of `known` is close to `typed`.
std::string suggestion(const std::string& typed, const std::vector<std::string>& known);

/// Logs a warning for each KVATLAS_* variable that nothing reads, if it is close to one that this command reads.
/// It is never an error, because the environment is shared with other programs.
void warn_of_mistyped_variables(std::vector<std::string> of_this_command,
                                const std::vector<std::string>& of_any_command);

}  // namespace kvatlas::cli
