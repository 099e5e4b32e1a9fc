"""Checks formatting, static analysis, types and module boundaries, for the given files or the whole checkout."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

TOOLS = Path(sys.executable).parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "kvatlas" / "clang-tidy"
INCLUDE = re.compile(r'^#include [<"](.+)[>"]', re.MULTILINE)

HEADER_ROOTS = [
    Path(),
    Path("tools/bench"),
    *(
        path
        for depth in ("*", "*/*")
        for name in ("include", "internal", "src")
        for path in Path().glob(f"{depth}/{name}")
    ),
]


@cache
def project_includes(path: Path) -> list[Path]:
    roots = [path.parent, *HEADER_ROOTS]
    return [root / name for name in INCLUDE.findall(path.read_text()) for root in roots if (root / name).is_file()]


def boundaries_hold(path: Path) -> bool:
    """The compiler keeps each module to what it links. This closes the two ways around that."""
    faults = [f"{path}: {name} climbs out of its folder" for name in INCLUDE.findall(path.read_text()) if ".." in name]
    if "include" in path.parts:
        private = (header for header in project_includes(path) if "include" not in header.parts)
        faults += (f"{path}: a public header may not include the private {header}" for header in private)
    for fault in faults:
        print(fault)
    return not faults


def fingerprint(source: Path) -> str:
    seen, todo = set(), [source, Path(".clang-tidy")]
    while todo:
        path = todo.pop()
        if path not in seen:
            seen.add(path)
            todo += project_includes(path)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(seen))).hexdigest()


def is_tidy(source: Path) -> bool:
    """Runs clang-tidy, unless this source has already passed with these very headers."""
    stamp = PASSED / fingerprint(source)
    if stamp.exists():
        return True
    # The compiler's warnings are the build's business.
    command = ["clang-tidy-22", "-p", "build", "--quiet", "--extra-arg=-w", str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout, result.stderr, flush=True)
        return False
    PASSED.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    return True


def passes(command: list[str | Path], files: list[Path]) -> bool:
    return not files or subprocess.run([*command, *files], check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="only rewrite the files' formatting")
    parser.add_argument("files", nargs="*")
    args = parser.parse_args()
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *args.files]
    files = [path for path in map(Path, subprocess.check_output(listing, text=True).splitlines()) if path.is_file()]
    cpp = [path for path in files if path.suffix in {".cpp", ".hpp", ".cu"}]
    python = [path for path in files if path.suffix in {".py", ".pyi"}]
    if args.fix:
        fixes: list[list[str | Path]] = [[TOOLS / "ruff", "check", "-q", "--fix"], [TOOLS / "ruff", "format", "-q"]]
        return int(not all([passes(["clang-format-22", "-i"], cpp), *(passes(fix, python) for fix in fixes)]))

    compiled = {Path(entry["file"]) for entry in json.loads(Path("build/compile_commands.json").read_text())}
    typed = [path for path in python if not path.is_relative_to("tests")]
    results = [
        passes(["clang-format-22", "--dry-run", "--Werror"], cpp),
        passes([TOOLS / "ruff", "check", "-q"], python),
        passes([TOOLS / "ruff", "format", "-q", "--check"], python),
        passes([TOOLS / "mypy", "--strict", "--ignore-missing-imports", "--cache-dir", "build/mypy"], typed),
        *map(boundaries_hold, cpp),
    ]
    with ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", os.cpu_count() or 1))) as pool:
        results += pool.map(is_tidy, [path for path in cpp if path.suffix == ".cpp" and path.resolve() in compiled])
    print(f"lint: {len(cpp)} C++ and {len(python)} Python files, {results.count(False)} failed checks")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
