"""usage: fetch_python.py FOLDER. Installs conda-forge's Python 3.12, with its headers, into a folder of its own."""

import asyncio
import sys

import rattler


async def main(folder: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["python 3.12.* *_cpython"], virtual_packages=machine)
    await rattler.install(packages, folder, show_progress=False)


asyncio.run(main(sys.argv[1]))
