"""The evaluator of `run inference`."""

import errno
import hashlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.engines import Evaluator
from monai.engines.utils import IterationEvents
from torch import nn
from tqdm import tqdm

from hbformer_components.backends.predictor import Predictor
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.comparison import normalize_config
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.engines.logger import engine_logger
from hbformer_components.errors import (
    BatchError,
    ConfigError,
    OutputError,
    describe_error,
    find_user_error,
    prefix_input_errors,
)
from hbformer_components.inferers import InferencePipeline, Prediction
from hbformer_components.inferers.pipeline import create_engine_output
from hbformer_components.io import Scan, SkippedInput, Source
from hbformer_components.io.reading import resolve_source
from hbformer_components.labels import Labels
from hbformer_components.writers import ScanResult, SlideResult, Writer
from hbformer_components.writers.directory import OutputDirectory, iterate_numbered_names
from hbformer_components.writers.messages import describe_failure
from hbformer_components.writers.results import ModelIdentity, ResultStore, StagedResult, compute_short_digest
from hbformer_components.writers.summaries import record_skipped_inputs, write_summaries

logger = logging.getLogger(__name__)

# The entries that select inputs, outputs or hardware. A result is computed again if any other entry changes.
_NON_MODEL_KEYS = frozenset(
    {"bundle_root", "dataset_dir", "output_dir", "dataset", "inputs", "device", "overwrite", "ensemble", "imports"}
    | {"formats", "probabilities", "report", "writers", "handlers", "evaluator"}
)
# After one of these, no further scan could be written either.
_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_POLL_INTERVAL_SECONDS = 0.25


class InferenceEvaluator(Evaluator):
    """Runs `pipeline` and `writers` on each unfinished scan, then summarizes the whole output directory.

    An iteration is a scan that was predicted in memory. After it, `state.output` and `state.batch` hold ``image`` and
    ``pred`` on the input's grid, and `state.result_name` is the stem of its files. Finished scans, scans without a
    prediction and whole slides fire no iteration events. At the end of the epoch, the state holds the last scan or, if
    that has no prediction, one empty voxel.

    Args:
        device: the network's device.
        dataset: its `data` lists ``{"image": source or path}``. `pipeline` loads the images.
        network: with its weights.
        pipeline: produces the predictions.
        writers: run in this order. One that fails does not affect the others.
        labels: the structures of the masks.
        output_dir: the output directory, which other jobs may share.
        bundle_root: the bundle's directory.
        config: the whole config, which identifies the settings of a result.
        skipped: the inputs that are not segmented, for the report.
        report: whether to write `report.html`.
        overwrite: whether to compute every scan, and replace the files that have its names.
        val_handlers: see `monai.engines.Evaluator`.
    """

    def __init__(
        self,
        device: torch.device | str,
        dataset: Dataset,
        network: nn.Module,
        pipeline: InferencePipeline,
        writers: Sequence[Writer],
        labels: Labels,
        output_dir: str,
        bundle_root: str,
        config: Mapping[str, Any],
        skipped: Sequence[SkippedInput] = (),
        report: bool = True,
        overwrite: bool = False,
        val_handlers: Sequence = (),
    ) -> None:
        super().__init__(device, range(len(dataset)), decollate=False)
        self.logger = engine_logger
        self.dataset = dataset
        self.network = network
        self.pipeline = pipeline
        self.writers = _name_writers(writers)
        self.labels = labels
        self.output_dir = output_dir
        self.bundle = Bundle(Path(bundle_root))
        self.config = config
        self.skipped = skipped
        self.report = report
        self.overwrite = overwrite
        self.add_event_handler(Events.EPOCH_COMPLETED, self._restore_state)
        self._register_handlers(val_handlers)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Segment the scans.

        Raises:
            OutputError: if the output directory cannot be written to.
            BatchError: after the other scans are done, if any scan failed.
        """
        sources = [resolve_source(item["image"]) for item in self.dataset.data]
        if not sources:
            raise ConfigError("dataset_dir is not set. Set it to a scan, or to a directory of scans.")
        for item in self.skipped:
            logger.warning("Skipped %s: %s", item.path, item.reason)
        self._scan_count = len(sources)
        self._failure_count = 0
        with OutputDirectory(self.output_dir, self.overwrite) as output:
            with output.wrap_write_errors():
                self._store = ResultStore(output, self._identify_model(), self.writers)
                record_skipped_inputs(output, self.skipped, self.bundle.name)
            try:
                with (
                    self.pipeline.create_predictor(self.network) as predictor,
                    closing(self._iterate_outputs(sources, predictor)) as self.data_loader,  # type: ignore[type-var]
                ):
                    self.state.epoch_length = None
                    super().run(global_epoch)
            except BaseException:
                with suppress(OSError, OutputError):
                    write_summaries(output, self.report)
                raise
            with output.wrap_write_errors():
                summary_path = write_summaries(output, self.report)
        if self._failure_count:
            raise BatchError(f"{self._failure_count} of {len(sources)} scans failed. See {summary_path}")
        logger.info("Segmented %d of %d scans. See %s", len(sources), len(sources), summary_path)

    def _iteration(self, engine: Evaluator, batch: Any) -> Any:
        self.state.output = [dict(item) for item in batch]
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _restore_state(self) -> None:
        """Fill the state for epoch-level handlers. Ignite clears `state.batch` when the data ends."""
        if self.state.output is None:
            voxels = np.zeros((1, 1, 1, 1), np.uint8)
            self.state.output = create_engine_output(Prediction(Scan(voxels, np.eye(4)), voxels[0]))
        self.state.batch = [dict(item) for item in self.state.output]

    def _iterate_outputs(self, sources: Sequence[Source], predictor: Predictor) -> Iterator[Any]:
        """Process every source, and yield the engine output of each prediction. This is the engine's data loader.

        A source that another job has claimed is tried again at the end, so it is computed here if that job fails.
        """
        with (
            tqdm(desc="Segmenting", total=len(sources), unit="scan", disable=len(sources) == 1 or None) as progress,
            ThreadPoolExecutor(1) as reader,
        ):
            while sources:
                busy_sources: list[Source] = []
                claimed_sources = self._claim_sources(sources, busy_sources, progress)
                for source, scan_future in self._read_ahead(claimed_sources, reader):
                    self.state.output = None
                    engine_output = self._process_source(source, scan_future, predictor)
                    progress.update()
                    if engine_output:
                        yield engine_output
                    del engine_output, scan_future
                if busy_sources:
                    time.sleep(_POLL_INTERVAL_SECONDS)
                sources = busy_sources

    def _claim_sources(self, sources: Iterable[Source], busy_sources: list[Source], progress: tqdm) -> Iterator[Source]:
        for source in sources:
            with self._store.output.wrap_write_errors():
                status = self._store.claim(source)
            if status == "claimed":
                yield source
            elif status == "busy":
                busy_sources.append(source)
            else:
                logger.info("%s: finished earlier", source.path)
                progress.update()

    def _read_ahead(self, sources: Iterator[Source], reader: ThreadPoolExecutor) -> Iterator[tuple[Source, Future]]:
        """Yield each source with its scan, after starting to read the next one."""
        pending = []
        for source in sources:
            pending.append((source, reader.submit(self._read_scan, source)))
            if len(pending) > 1:
                yield pending.pop(0)
        yield from pending

    def _read_scan(self, source: Source) -> Scan | None:
        return None if self.pipeline.is_streamed(source) else self.pipeline.preprocessor.load_scan(source)

    def _process_source(self, source: Source, scan_future: Future, predictor: Predictor) -> Any:
        """Predict, write and commit one source. Return its engine output, if it has one."""
        output = self._store.output
        staged = StagedResult()
        prediction = None
        write_error = None
        with output.stage() as staging_directory:
            arguments = (source, self.labels, staging_directory, self._scan_count)
            try:
                if (scan := scan_future.result()) is None:
                    with self.pipeline.open_slide(source, predictor) as stream:
                        write_error = self._run_writers(SlideResult(*arguments, stream), staged)
                else:
                    with prefix_input_errors(source.path):
                        prediction = self.pipeline(scan, predictor)
                    write_error = self._run_writers(ScanResult(*arguments, prediction), staged)
            except Exception as error:
                self._record_error(error, source, staged)
            with output.wrap_write_errors():
                self.state.result_name, entry = self._store.commit(source, staged)
                if write_error:
                    raise write_error
        if entry["error"]:
            self._failure_count += 1
        return prediction and create_engine_output(prediction)

    def _run_writers(self, result: ScanResult | SlideResult, staged: StagedResult) -> OSError | None:
        """Add the files and errors of each writer to `staged`. Return an error that should end the run, if any."""
        for writer_name, writer in self.writers.items():
            earlier_paths = set(result.staging_directory.iterdir())
            try:
                if isinstance(result, ScanResult):
                    writer.write(result)
                else:
                    writer.write_slide(result)
            except Exception as error:
                if isinstance(error, OSError) and error.errno in _FATAL_ERRNOS:
                    staged.errors.append(f"{writer_name}: {error.strerror}")
                    return error
                self._record_error(error, result.source, staged, writer_name)
                if isinstance(result, SlideResult):
                    # The stream stopped at an unknown position.
                    break
            else:
                new_paths = sorted(set(result.staging_directory.iterdir()) - earlier_paths)
                paths = {path.name.removeprefix(result.source.name): path for path in new_paths}
                staged.paths |= paths
                staged.suffixes_by_writer[writer_name] = list(paths)
        return None

    def _record_error(self, error: Exception, source: Source, staged: StagedResult, writer_name: str = "") -> None:
        cause = describe_error(error)
        prefix = f"{writer_name}: " if writer_name else ""
        message = prefix + (cause or repr(error))
        if not (find_user_error(error) and str(source.path) in message):
            message = f"{source.path}: {message}"
        logger.error("Failed: %s", message, exc_info=None if cause else error)
        output = self._store.output
        directories = [source.path.parent, output.path, output.staging_directory, self.bundle.root]
        staged.errors.append(prefix + describe_failure(error, directories))

    def _identify_model(self) -> ModelIdentity:
        settings = {key: value for key, value in normalize_config(self.config).items() if key not in _NON_MODEL_KEYS}
        members = getattr(self.pipeline.inferer, "ensemble", ())
        return ModelIdentity(
            bundle=self.bundle.name,
            bundle_version=self.bundle.read_config("metadata")["version"],
            weights_sha256=compute_file_digest(self.bundle.weights_path),
            settings=compute_short_digest([sorted(settings.items()), *map(_compute_weights_digest, members)]),
            ensemble_size=1 + len(members),
        )


def _name_writers(writers: Sequence[Writer]) -> dict[str, Writer]:
    """Key each writer by its class name, with a number if the class occurs again."""
    named_writers: dict[str, Writer] = {}
    for writer in writers:
        name = next(name for name in iterate_numbered_names(type(writer).__name__) if name not in named_writers)
        named_writers[name] = writer
    return named_writers


def _compute_weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
