"""Runs the `kvatlas` program that is bundled in the package, in place of this Python process."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these signals, and the program would inherit that setting across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).parent / "bin" / "kvatlas"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
