# ./run fuzz [SECONDS [TARGET...]]: runs each libFuzzer target for that long, under ASan and UBSan, one on each core.

seconds=${1:-10}
shift || true
[[ $seconds =~ ^[1-9][0-9]*$ ]] || {
  say "usage: ./run fuzz [SECONDS [TARGET...]]"
  exit 2
}
# shellcheck disable=SC2046
need_packages $(<scripts/packages.txt) clang-22 libclang-rt-22-dev lld-22 llvm-22
folder=build/fuzz
[[ -f $folder/build.ninja ]] || cmake -S tests/fuzz -B $folder -G Ninja -DCMAKE_CXX_COMPILER=clang++-22 >&2
cmake --build $folder --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2

# The corpus is kept, so each run goes on from the last.
fuzz_one() {
  local log=$folder/$1.log corpus=$folder/corpus/$1
  mkdir -p "$corpus"
  if KVATLAS_FUZZ_TARGET=$1 KVATLAS_FUZZ_CORPUS=$corpus KVATLAS_LOG=off $folder/fuzz "$corpus" \
    -max_total_time="$seconds" -max_len=8192 -timeout=30 -artifact_prefix="$folder/$1-" >"$log" 2>&1; then
    echo "$1: clean; $(tail -1 "$log")"
  else
    grep -v '^#[0-9]' "$log" | tail -60 >&2
    echo "$1: FAILED; to repeat it: KVATLAS_FUZZ_TARGET=$1 $folder/fuzz $(sed -n 's/.*Test unit written to //p' "$log" | tail -1)"
    return 1
  fi
}
export -f fuzz_one
export folder seconds
(($#)) || set -- $(KVATLAS_FUZZ_TARGET='' $folder/fuzz)
printf '%s\n' "$@" | xargs -n 1 -P "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" bash -c 'fuzz_one "$0"' || exit 1
