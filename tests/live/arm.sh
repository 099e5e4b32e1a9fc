# ./run check arm: cross-builds for aarch64, and runs the C++ tests and the program under qemu-user. It needs Debian.

# shellcheck disable=SC2046
need_packages $(<scripts/packages.txt) g++-aarch64-linux-gnu qemu-user mmdebstrap openssl
folder=build-arm
sysroot=$root/$folder/sysroot
libraries=$(grep -E -- '-dev$|^catch2$' scripts/packages.txt | paste -sd,)

if [[ $(cat "$sysroot/libraries" 2>/dev/null) != "$libraries" ]]; then
  say "unpacking Debian's arm64 libraries into $sysroot"
  rm -rf "$sysroot"
  mkdir -p "$folder"
  mmdebstrap --quiet --variant=extract --architectures=arm64 --include="libstdc++-$(g++ -dumpversion)-dev,$libraries" \
    "$(source /etc/os-release && echo "$VERSION_CODENAME")" "$sysroot"
  # An absolute link would lead to this machine's own library.
  find "$sysroot" -type l -lname '/*' | while read -r link; do ln -sfnr "$sysroot$(readlink "$link")" "$link"; done
  echo "$libraries" >"$sysroot/libraries"
fi

cmake --preset release -B "$folder" --toolchain "$root/cmake/Aarch64.cmake" -DCMAKE_SYSROOT="$sysroot" \
  -DKVATLAS_WERROR=ON -DKVATLAS_CUDA=OFF >&2
cmake --build "$folder" --parallel "$(nproc)" >&2
export KVATLAS_EMULATOR=qemu-aarch64 QEMU_LD_PREFIX=$sysroot
ctest --test-dir "$folder" --output-on-failure --parallel "$(nproc)"

# The program itself: what earlier releases stored, TLS, the picker and discovery.
need_venv build/venv scripts/requirements.txt
mkdir -p "$folder/emulated/bin"
printf '#!/bin/sh\nexec qemu-aarch64 "%s" "$@"\n' "$root/$folder/bin/kvatlas" >"$folder/emulated/bin/kvatlas"
chmod +x "$folder/emulated/bin/kvatlas"
KVATLAS_BUILD=$root/$folder/emulated build/venv/bin/pytest -q \
  tests/e2e/test_{engine_checkpoints,engine_recordings,tls,picker,pod_discovery}.py
