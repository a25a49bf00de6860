import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.environments import create_offline_variables

CHECKOUT = Path(__file__).parents[2]
SCRIPTS_DIRECTORY = CHECKOUT / ".venv-label" / "bin"
_BOUNDARY = "multipart-boundary"
_POLL_INTERVAL_S = 0.5
_TIMEOUT_S = 600


@dataclass
class LabelClient:
    """Sends the requests of the viewers' plug-ins to a server on loopback."""

    port: int
    log_path: Path

    def send_request(self, method, path, body=None, headers=()):
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", body, dict(headers), method=method)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_TIMEOUT_S)

    def get_json(self, path):
        return json.load(self.send_request("GET", path))

    def post_json(self, path, content):
        headers = {"Content-Type": "application/json"}
        return self.send_request("POST", path, json.dumps(content).encode(), headers).read()

    def send_form(self, method, path, headers=(), **fields):
        """Send each `Path` in `fields` as a file, and any other value as JSON."""
        body = b""
        for key, value in fields.items():
            file_name = f'; filename="{value.name}"' if isinstance(value, Path) else ""
            body += f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="{key}"{file_name}\r\n\r\n'.encode()
            body += (value.read_bytes() if file_name else json.dumps(value).encode()) + b"\r\n"
        headers = dict(headers) | {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
        return self.send_request(method, path, body + f"--{_BOUNDARY}--\r\n".encode(), headers).read()

    def run_inference(self, model, image_id, output_path):
        output_path.write_bytes(self.send_form("POST", f"/infer/{model}?output=image&image={image_id}", params={}))
        return output_path

    def submit_mask(self, image_id, mask_path, segment_names):
        segments = [{"name": name, "idx": index} for index, name in enumerate(segment_names, 1)]
        self.send_form("PUT", f"/datastore/label?image={image_id}", label=mask_path, params={"label_info": segments})

    def get_slicer_training_options(self, model):
        """Return the options that 3D Slicer sends by default, with `max_epochs` set to 1."""
        offered = self.get_json("/info/")["trainers"][model]["config"]
        defaults = {key: value[0] if isinstance(value, list) else value for key, value in offered.items()}
        return defaults | {"max_epochs": 1, "client_id": "user-xyz"}

    def run_training(self, model, **options):
        """Train in the server's background process, and return the task's final status."""
        self.post_json(f"/train/{model}", {"max_epochs": 1, **options})
        while (task := self.get_json("/train/"))["status"] in ("SUBMITTED", "RUNNING"):
            time.sleep(_POLL_INTERVAL_S)
        return task["status"]

    def is_ready(self):
        try:
            return bool(self.get_json("/info/"))
        except urllib.error.HTTPError:
            raise
        except urllib.error.URLError:
            return False


@pytest.fixture(scope="session")
def label_scripts_directory():
    if not (SCRIPTS_DIRECTORY / "hbformer").exists():
        pytest.skip("`make label` has not been run")
    return SCRIPTS_DIRECTORY


@pytest.fixture(scope="session")
def start_server(label_scripts_directory, tmp_path_factory):
    """A context manager that runs a program of Label's environment offline on a free port, and yields its client."""

    @contextmanager
    def start(program, *arguments, cwd):
        log_directory = tmp_path_factory.mktemp("server")
        with socket.create_server(("127.0.0.1", 0)) as unused_socket:
            client = LabelClient(unused_socket.getsockname()[1], log_directory / "log.txt")
        command = [label_scripts_directory / program, *arguments, "--port", str(client.port)]
        variables = create_offline_variables(log_directory / "offline", CHECKOUT) | {
            "MONAI_LABEL_SESSION_PATH": str(log_directory)
        }
        with client.log_path.open("w") as log:
            process = subprocess.Popen(command, cwd=cwd, env=variables, stdout=log, stderr=log)
        try:
            while not client.is_ready():
                assert process.poll() is None
                time.sleep(_POLL_INTERVAL_S)
            yield client
        finally:
            process.kill()
            process.wait()
            print(client.log_path.read_text())

    return start
