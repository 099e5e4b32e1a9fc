# The CUDA toolkit, which is optional. Source this file after scripts/setup.sh.

# Exports CUDACXX, the path of a CUDA compiler, which CMake picks up. Without a toolkit on this machine, it installs
# the few parts that the build needs from NVIDIA's Python wheels (300 MB, no root). If that fails, or if
# KVATLAS_CUDA=OFF, the build goes on without CUDA.
need_cuda() {
  if [[ ${KVATLAS_CUDA:-} == OFF ]]; then
    unset CUDACXX
    return
  fi
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas/cuda-13.0 nvcc
  for nvcc in "${CUDACXX:-}" "$(command -v nvcc)" /usr/local/cuda/bin/nvcc "$folder/nvidia/cu13/bin/nvcc"; do
    if [[ -x $nvcc && $("$nvcc" --version) =~ release\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 12)); then
      export CUDACXX=$nvcc
      return
    fi
  done

  local parts='cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*' work
  say "installing into $folder with pip: $parts"
  need_packages python3-venv
  mkdir -p "${folder%/*}"
  work=$(mktemp -d "$folder.XXXXXX")
  if /usr/bin/python3 -m venv "$work/venv" &&
    "$work/venv/bin/pip" install -q --disable-pip-version-check --target "$work/toolkit" "$parts" >&2; then
    # Only a whole toolkit gets the name. If another build was quicker, its copy stays.
    mv -T "$work/toolkit" "$folder" 2>/dev/null || true
    export CUDACXX=$folder/nvidia/cu13/bin/nvcc
  else
    say "no CUDA toolkit could be installed, so this build will not use a GPU; set CUDACXX to an nvcc of CUDA 12 or later"
  fi
  rm -rf "$work"
}
