"""usage: fetch_conda.py FOLDER SPEC... Installs packages from conda-forge into a folder of their own."""

import asyncio
import sys

import rattler


async def main(folder: str, *specs: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(packages, folder, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
