"""Unpacks conda-forge's Python for any platform: fetch_python.py PLATFORM VERSION FOLDER."""

import asyncio
import sys
from pathlib import Path

import rattler
from rattler.package_streaming import download_and_extract

SYSTEMS = {"__glibc": "2.28", "__linux": "4.18", "__osx": "13", "__unix": "0", "__win": "10"}


async def fetch(platform: str, version: str, folder: Path) -> None:
    assumed = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(number), rattler.BuildString("0")
        )
        for name, number in SYSTEMS.items()
    ]
    records = await rattler.solve(
        ["conda-forge"],
        [f"python={version}"],
        platforms=[platform, "noarch"],
        virtual_packages=assumed,
    )
    if platform.startswith("osx"):  # installing needs Apple's codesign, and only headers are wanted
        [python] = [record for record in records if record.name.normalized == "python"]
        await download_and_extract(rattler.Client(), python.url, folder, python.sha256)
    else:
        await rattler.install(
            records, folder, platform=rattler.Platform(platform), show_progress=False
        )


if __name__ == "__main__":
    platform, version, folder = sys.argv[1:]
    if not (done := Path(folder, "fetched")).exists():
        asyncio.run(fetch(platform, version, Path(folder)))
        done.touch()
