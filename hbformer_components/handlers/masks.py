"""Saving the masks that an evaluator predicts."""

from dataclasses import replace
from pathlib import Path

from ignite.engine import Events

from hbformer_components.data.cases import Case
from hbformer_components.engines.evaluator import CaseEvaluator
from hbformer_components.inferers import Prediction
from hbformer_components.io import write_mask
from hbformer_components.io.naming import assign_unique_names
from hbformer_components.io.source import split_file_name
from hbformer_components.writers.directory import OutputDirectory


class SaveMaskHandler:
    """Writes the prediction of each case into `output_dir`/masks. Under `torchrun`, each process writes its own cases.

    A volume gives `<case>_seg.nii.gz`, a 2D image `<case>_seg.png`, and a stack `<case>/<image>_seg.png`.

    Args:
        output_dir: the directory of the evaluation.
        overwrite: see `OutputDirectory.publish`.
    """

    def __init__(self, output_dir: str, overwrite: bool = False) -> None:
        self.output = OutputDirectory(output_dir, overwrite)

    def attach(self, evaluator: CaseEvaluator) -> None:
        # Every process derives the names from all cases, so they agree.
        case_names = [case.name for case in evaluator.dataset.data]
        self._file_stems = dict(zip(case_names, assign_unique_names(case_names, [()] * len(case_names)), strict=True))
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._save_mask)

    def _save_mask(self, evaluator: CaseEvaluator) -> None:
        case = evaluator.state.case
        stem = self._file_stems[case.name]
        with self.output, self.output.stage() as staging_directory, self.output.wrap_write_errors():
            _write_case_mask(evaluator.state.prediction, case, staging_directory / "masks", stem)
            self.output.publish(staging_directory, f"masks/{stem}")


def _write_case_mask(prediction: Prediction, case: Case, directory: Path, stem: str) -> None:
    scan = prediction.scan
    if not scan.is_2d_image:
        write_mask(prediction.mask, scan, directory / f"{stem}_seg.nii.gz")
    elif prediction.mask.shape[2] == 1:
        write_mask(prediction.mask, scan, directory / f"{stem}_seg.png")
    else:
        image_stems = [split_file_name(path.name)[0] for path in case.images]
        for index, image_stem in enumerate(assign_unique_names(image_stems, [()] * len(image_stems))):
            image = replace(scan, voxels=scan.voxels[..., index, None])
            write_mask(prediction.mask[..., index, None], image, directory / stem / f"{image_stem}_seg.png")
