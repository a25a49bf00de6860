"""Python environments like a user's, without this checkout, its test tools or network access."""

import configparser
import os
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

_OFFLINE_SITECUSTOMIZE = """
import sys

def reject_remote_host(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "localhost"):
        raise RuntimeError(f"Attempted to connect to {host} in an offline test.")

sys.addaudithook(reject_remote_host)
"""


def read_package_requirements():
    """Return the lines of `install_requires`."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    return setup["options"]["install_requires"].split()


def create_offline_variables(directory, *import_paths):
    """Return environment variables that restrict Python to loopback, with only `import_paths` added to its path."""
    directory.mkdir()
    (directory / "sitecustomize.py").write_text(_OFFLINE_SITECUSTOMIZE)
    python_path = os.pathsep.join(map(str, (directory, *import_paths)))
    return os.environ | {"PYTHONPATH": python_path, "HBFORMER_CACHE": str(directory / "cache")}


def create_environment(directory, requirements):
    """Create a venv that links `requirements` and their dependencies from this one. Return its scripts directory."""
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    pending = [Requirement(line) for line in (*requirements, "pip")]
    visited = set()
    while pending:
        requirement = pending.pop()
        if str(requirement) in visited:
            continue
        visited.add(str(requirement))
        installed = distribution(requirement.name)
        for top_level_name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site_packages / top_level_name).exists():
                (site_packages / top_level_name).symlink_to(installed.locate_file(top_level_name))
        pending += _list_dependencies(installed, requirement.extras)
    return directory / "bin"


def _list_dependencies(installed, extras):
    return [
        requirement
        for requirement in map(Requirement, installed.requires or ())
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def run_command(*command, **options):
    """Run `command`, assert that it succeeds, and return its combined output."""
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert process.returncode == 0, process.stdout
    return process.stdout
