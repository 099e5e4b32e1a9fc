# Builds deploy/Dockerfile and runs the image. It needs root, but no Docker engine and no registry: debootstrap makes
# the base image, of the Debian release that the argument names, by default bookworm. Images are kept under build-image/.

((EUID == 0)) || fail "this check needs root"
need_packages buildah podman runc debootstrap ccache iproute2 openssl
need_venv build/venv scripts/requirements.txt
folder=$root/build-image
suite=${1:-bookworm}
mkdir -p "$folder" "$(ccache --get-config cache_dir)"
export CONTAINERS_STORAGE_CONF=$folder/storage.conf BUILDAH_ISOLATION=chroot
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/images"\nrunroot = "/run/kvatlas-image"\n' "$folder" >"$CONTAINERS_STORAGE_CONF"

if ! buildah inspect "localhost/debian:$suite" >/dev/null 2>&1; then
  say "making the base image with debootstrap"
  base=$(buildah from scratch)
  debootstrap --variant=minbase "$suite" "$(buildah mount "$base")" >"$folder/debootstrap.log"
  buildah run "$base" apt-get clean
  buildah commit --quiet --rm "$base" "localhost/debian:$suite"
fi

# With ccache, only the first build has to compile everything.
buildah build --file deploy/Dockerfile --tag localhost/kvatlas --build-arg BASE="localhost/debian:$suite" \
  --volume "$(ccache --get-config cache_dir):/root/.cache/ccache" . >&2
buildah rmi --prune >/dev/null
unshare --net sh -c 'ip link set lo up && exec "$@"' - build/venv/bin/pytest -q tests/live/image_checks.py
