#!/usr/bin/env bash
# Prints the Debian or Ubuntu packages that hold the shared libraries of a program.
set -euo pipefail
readelf --dynamic "$1" | sed -n 's|.*(NEEDED).*\[\(.*\)\]|*/\1|p' | xargs dpkg-query --search |
  grep -- "-linux-gnu/" | cut -d: -f1 | sort -u
