"""`hbformer label`."""

import os
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.weights import load_network
from hbformer_components.errors import InputError, MissingDependencyError
from hbformer_components.integrations.monai_label.app_directory import create_app_directory

_HOST = "127.0.0.1"
_GUARDED_APP = "hbformer_components.integrations.monai_label.server:app"


def serve_bundle(bundle: str, studies: Path, app: Path = Path("label_app"), port: int = 8000) -> None:
    """Run a MONAI Label server for a copy of the bundle, until it is interrupted.

    Args:
        bundle: a directory, or a unique part of a shipped bundle's name.
        studies: the directory of scans. Label adds the submitted masks to it.
        app: the directory for the served copy, its training runs and the logs.
        port: the TCP port on 127.0.0.1.
    """
    if not find_spec("monailabel"):
        raise MissingDependencyError(
            "MONAI Label is not installed in this environment. Run `make label`, then use .venv-label/bin/hbformer."
        )
    from monailabel.main import Main

    source = Bundle.find(bundle)
    studies = studies.expanduser().absolute()
    app = app.expanduser().absolute()
    if not studies.is_dir():
        raise InputError(f"--studies must be a directory, got {studies}.")
    # Label itself would load damaged or mismatched weights without an error.
    load_network(source)
    served = create_app_directory(source, app)
    load_network(served)
    print(
        f"Serving {served.root}. Training updates this copy.\n"
        f"In 3D Slicer's MONAI Label module, enter http://{_HOST}:{port} as the server and press its refresh button.\n"
        "In QuPath, enter the same under Preferences > MONAI Label. Ctrl+C stops the server.",
        flush=True,
    )

    arguments = ["start_server", "--verbose", "WARNING", "--uvicorn_app", _GUARDED_APP]
    arguments += ["--app", str(app), "--studies", str(studies), "--host", _HOST, "--port", str(port)]
    # Label downloads files if it has its default `zoo_source`, or if SAM 2 is enabled.
    for key, value in {"models": served.name, "zoo_source": "ngc", "sam2": "false"}.items():
        arguments += ["--conf", key, value]
    # Training writes to `runs` in the working directory. With several GPUs, it looks for `torchrun` on PATH.
    os.chdir(app)
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    launcher = Main(loglevel="WARNING")
    launcher.action_start_server(launcher.args_parser().parse_args(arguments))
