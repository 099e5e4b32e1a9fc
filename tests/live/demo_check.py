"""Holds `kvatlas demo` to its promises on a whole trace. Arguments: the program and the trace."""

import json
import subprocess
import sys
import tempfile

program, trace = sys.argv[1:]


def report(*arguments):
    return json.loads(subprocess.check_output([program, *map(str, arguments), "--json"]))


def holds(in_flight, taken):
    demo = report("demo", "--trace", trace, "--in-flight", in_flight, "--trace-out", taken)
    simulated = report("simulate", "--trace", taken, "--in-flight", in_flight, "--policy", "default")
    plain, aware = demo["policies"]["round-robin"], demo["policies"]["default"]
    least_share = min(aware["worker_requests"]) / demo["requests"]
    simulated_rate = simulated["policies"]["default"]["hit_rate"]
    print(
        f"{in_flight:2} in flight: round robin {plain['hit_rate']:.1%}, prefix-aware {aware['hit_rate']:.1%}, "
        f"simulated {simulated_rate:.1%}, least share {least_share:.1%}, predicted {aware['prediction_accuracy']:.2%}, "
        f"{plain['seconds'] + aware['seconds']:.0f} s"
    )
    promises = {
        "twice the hits of round robin": aware["hit_rate"] >= 2 * plain["hit_rate"],
        "5% of the requests for each worker": least_share >= 0.05,
        "the simulator within 2 points": abs(simulated_rate - aware["hit_rate"]) <= 0.02,
        "the index predicts each hit": demo["index_check"]["predicted"] == demo["index_check"]["requests"],
        "each hit predicted, one at a time": in_flight > 1 or aware["prediction_accuracy"] == 1,
    }
    for promise, kept in promises.items():
        if not kept:
            print(f"FAILED: {promise}")
    return all(promises.values())


with tempfile.NamedTemporaryFile() as file:
    results = [holds(in_flight, file.name) for in_flight in (1, 8, 32)]
sys.exit(not all(results))
