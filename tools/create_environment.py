"""Create a conda environment from a file, whether or not a conda client is installed.

Usage: create_environment.py environment.yml FOLDER
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

INSIDE = "--with-rattler"


def with_rattler(specification: Path, prefix: Path) -> None:
    import rattler
    import yaml

    wanted = yaml.safe_load(specification.read_text())
    channels = [channel for channel in wanted["channels"] if channel != "nodefaults"]
    specs = [rattler.MatchSpec(spec, strict=False) for spec in wanted["dependencies"]]

    async def create() -> None:
        virtual = rattler.VirtualPackage.detect()
        records = await rattler.solve(channels, specs, virtual_packages=virtual)
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

    asyncio.run(create())


def create_environment(specification: Path, prefix: Path) -> None:
    if (prefix / "conda-meta").is_dir():
        shutil.rmtree(prefix)  # outdated, or left half made
    elif prefix.exists() and (not prefix.is_dir() or any(prefix.iterdir())):
        sys.exit(f"{prefix} exists and is not a conda environment. Use `make ENV_DIR=FOLDER ...`.")
    client = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if client:
        command = [client, "env", "create", "--yes", "--quiet", "--prefix", prefix]
        subprocess.run([*command, "--file", specification], check=True)
        return
    print("No conda client on PATH: installing with py-rattler.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = Path(folder, "bin", "python")
        subprocess.run([python, "-m", "pip", "install", "-q", "py-rattler", "pyyaml"], check=True)
        subprocess.run([python, __file__, specification, prefix, INSIDE], check=True)


if __name__ == "__main__":
    step = with_rattler if INSIDE in sys.argv else create_environment
    step(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
