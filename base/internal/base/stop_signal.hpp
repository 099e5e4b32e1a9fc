// SIGTERM and SIGINT as a request to stop, which any thread may wait for. No signal is blocked, so child processes
// can be stopped as usual.
#pragma once

#include <chrono>

namespace kvatlas {

/// From now on the first SIGTERM or SIGINT only requests a stop, and a second ends the process at once with status 1.
/// Writing to a closed pipe or socket fails instead of ending the process. Call it before the functions below.
void catch_stop_signals();

/// Has the effect of the first signal.
void request_stop();
bool stop_requested();

void wait_for_stop();
/// False if the time ran out first.
bool wait_for_stop(std::chrono::milliseconds timeout);

/// From now on SIGHUP does not end the process.
void catch_reload_signal();
/// Whether a SIGHUP has arrived since the last call.
bool take_reload_request();

}  // namespace kvatlas
