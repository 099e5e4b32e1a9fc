# ./run bench: builds kvatlas and the peers of the chosen parts, and compares them. Only this command needs Rust.
source tests/live/engines/setup.sh
cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas

# The peers' crates need a newer Rust than Debian 12's own, which has one as rustc-web.
need_rust() {
  PATH=$PATH:$HOME/.cargo/bin
  if ! command -v cargo >/dev/null && is_debian; then need_packages cargo-web; fi
  [[ $(cargo --version 2>/dev/null) =~ cargo\ 1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 88)) ||
    fail "the peers' indexes need Rust 1.88 or later; install it with rustup"
}

need_index_peers() {
  need_rust
  # Built from a copy, so that a new checkout does not rebuild the peers.
  mkdir -p "$cache/peers"
  diff -rq -x Cargo.lock tools/bench/index/peers "$cache/peers/source" &>/dev/null ||
    cp -rT tools/bench/index/peers "$cache/peers/source"
  CARGO_TARGET_DIR=$cache/peers cargo build --release --manifest-path "$cache/peers/source/Cargo.toml" >&2
}

need_packages python3 zstd
parts=$(/usr/bin/python3 tools/bench/run_all.py --list-parts "$@")
if [[ $parts != parts:* ]]; then # It was asked for its help.
  echo "$parts"
  exit
fi

if [[ $parts == "parts: routing " ]]; then
  build release kvatlas
else
  build release kvatlas bench_fleet bench_index bench_proxy bench_publish bench_service bench_sync
fi
if [[ $parts =~ \ (index|removals)\  ]]; then need_index_peers; fi
if [[ $parts =~ \ service\  ]]; then need_engine dynamo KVATLAS_DYNAMO_PYTHON 1; fi
if [[ $parts =~ \ (routing|proxy)\  ]]; then need_venv "$cache/proxy-peers" tools/bench/proxy/requirements.txt; fi
if [[ $parts =~ \ picker\  ]]; then
  need_packages openssl
  need_venv "$cache/envoy" tools/bench/picker/requirements.txt
fi

cd "$caller"
KVATLAS_BUILD=$root/build KVATLAS_INDEX_PEERS=$cache/peers/release exec /usr/bin/python3 "$root/tools/bench/run_all.py" "$@"
