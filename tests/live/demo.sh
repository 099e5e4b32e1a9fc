# Runs the demo on a whole Mooncake trace with 1, 8 and 32 requests in flight, and simulates the traffic that it wrote.

trace=${1:-${KVATLAS_TEST_DATA:-data}/mooncake-conversation.jsonl}
[[ $trace == /* ]] || trace=$caller/$trace
[[ -f $trace ]] || fail "usage: ./run check demo TRACE; docs/demo.md says where to get the trace"
need_packages python3
build release kvatlas
python3 tests/live/demo_check.py build/bin/kvatlas "$trace"
