"""MONAI Label's web application with request guards. Select it with `start_server --uvicorn_app`.

Label has no authentication, allows every origin, and evaluates request values as bundle config.
"""

import json
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from monailabel.app import app as unguarded_app
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.others.generic import device_list
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hbformer_components.bundle.weights import read_state_dict
from hbformer_components.errors import ConfigError, UserError
from hbformer_components.integrations.monai_label import validation
from hbformer_components.process import keep_freed_memory

_LOOPBACK_ORIGIN = r"https?://(localhost|127\.0\.0\.1)(:\d+)?"
_FORM_MEDIA_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")
# Module names in `monailabel.endpoints`.
_INFERENCE_ENDPOINTS = ("infer", "wsi_infer", "batch_infer")
_STORAGE_ENDPOINTS = ("datastore", "session")


class LoopbackOriginMiddleware:
    """Rejects requests from other origins. CORS alone hides the response, but still executes a form POST."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origins = [] if scope["type"] == "lifespan" else Headers(scope=scope).getlist("origin")
        if all(re.fullmatch(_LOOPBACK_ORIGIN, origin) for origin in origins):
            await self.app(scope, receive, send)
        else:
            response = JSONResponse({"detail": "Origin must be localhost or 127.0.0.1."}, HTTPStatus.FORBIDDEN)
            await response(scope, receive, send)


async def check_request(request: Request) -> None:
    """Validate a request, and the weights that it uses, before its endpoint runs."""
    endpoint = request.scope["endpoint"].__module__.rpartition(".")[2]
    if endpoint == "model" and request.method != "GET":
        raise HTTPException(HTTPStatus.FORBIDDEN, "The served weights can be replaced only by training.")
    model = request.path_params.get("model")
    try:
        for key, value in [*request.query_params.multi_items(), *request.path_params.items()]:
            validation.check_url_parameter(key, value)
        # The proxy forwards DICOMweb bodies without parsing them.
        has_options = request.method in ("POST", "PUT") and endpoint != "proxy"
        bodies = await _read_json_bodies(request) if has_options else []
        models = {model} if model else set()
        for body in bodies:
            models |= _check_body(endpoint, model, body)
    except ConfigError as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error
    for name in models:
        _check_weights(name)


async def _read_json_bodies(request: Request) -> list[dict[str, Any]]:
    """Return the JSON body, or each text field of a form. FastAPI caches both, so the endpoint gets the same data."""
    texts: list[str | bytes]
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() in _FORM_MEDIA_TYPES:
        texts = [value for _, value in (await request.form()).multi_items() if isinstance(value, str)]
    else:
        texts = [await request.body()]
    try:
        bodies = [json.loads(text or "null") for text in texts]
    except ValueError as error:
        raise ConfigError(f"Request body is not valid JSON: {error}") from error
    return [_require_object("body", body) for body in bodies] or [{}]


def _require_object(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ConfigError(f"Request value {key} must be a JSON object, got {type(value).__name__}.")
    return value or {}


def _check_body(endpoint: str, model: str | None, body: dict[str, Any]) -> set[str]:
    """Validate one JSON body, and return the names of the models that it selects."""
    validation.check_literal("body", body)
    if endpoint in _STORAGE_ENDPOINTS:
        return set()
    if endpoint == "train":
        return _check_training_body(model, body)
    # Label merges `params` of a region request, and the entry named after a scoring method, into the top level.
    option_sets = [body, *(value for value in body.values() if isinstance(value, dict))]
    for options in option_sets:
        validation.check_task_options(options, device_list())
        if endpoint in _INFERENCE_ENDPOINTS:
            validation.check_prediction_tag(options)
    return {options["model"] for options in option_sets if "model" in options}


def _check_training_body(model: str | None, body: dict[str, Any]) -> set[str]:
    """Validate a request to train `model`. If it is None, all models train, and each may have an entry in `body`."""
    trainers = app_instance().info()["trainers"]
    if model is not None:
        if model not in trainers:
            raise ConfigError(f"Request value model must be one of {list(trainers)}, got {model!r}.")
        validation.check_training_options(body, trainers[model]["config"])
        return {model}
    shared_options = {key: value for key, value in body.items() if key not in trainers}
    for name, trainer in trainers.items():
        validation.check_training_options(shared_options, trainer["config"])
        validation.check_training_options(_require_object(name, body.get(name)), trainer["config"])
    return set(trainers)


def _check_weights(model: str) -> None:
    """Verify the weights file, which Label reloads without a checksum whenever it changes."""
    path = app_instance().model_file(model, validate=False)
    try:
        if path is not None and path.endswith(".pt"):
            read_state_dict(Path(path))
    except UserError as error:
        raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, str(error)) from error


# This module is the entry point of the server process.
keep_freed_memory()
app = FastAPI(title=unguarded_app.title, openapi_url=None, dependencies=[Depends(check_request)])
app.include_router(unguarded_app.router)
app.add_middleware(CORSMiddleware, allow_origin_regex=_LOOPBACK_ORIGIN, allow_methods=["*"], allow_headers=["*"])
app.add_middleware(LoopbackOriginMiddleware)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])
