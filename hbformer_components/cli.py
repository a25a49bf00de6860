"""The `hbformer` command. It only parses arguments; each subcommand is a module of `commands`, imported on use."""

import argparse
import atexit
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from hbformer_components import __version__
from hbformer_components.errors import describe_error
from hbformer_components.process import configure_process, keep_freed_memory

_BUNDLE_HELP = "a bundle directory, or a unique part of a name from `hbformer bundles`"
_ENSEMBLE_BUNDLE_HELP = f"{_BUNDLE_HELP}, or a study directory, whose runs form an ensemble"
_INTERRUPTED_STATUS = 130

Parser = argparse.ArgumentParser


def _add_output_option(parser: Parser) -> None:
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="the output directory")


def _add_overwrite_option(parser: Parser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="compute again, and replace earlier or edited files in OUT"
    )


def _add_data_option(parser: Parser, required: bool = True) -> None:
    parser.add_argument("--data", required=required, type=Path, help="a dataset directory or a datalist")


def _add_set_option(parser: Parser) -> None:
    help_text = "override config entries, as in epochs=10 or slicing#spacing_mm=0.8"
    parser.add_argument("--set", dest="settings", nargs="+", action="extend", metavar="KEY=VALUE", help=help_text)


def _add_report_option(parser: Parser) -> None:
    parser.add_argument("--no-report", dest="report", action="store_false", help="skip the previews and report.html")


def _add_protocol_option(parser: Parser) -> None:
    parser.add_argument("--protocol", choices=("patient", "slice", "transunet", "pooled"), help="default: patient")


def _add_patient_options(parser: Parser) -> None:
    parser.add_argument("--patient-pattern", help="a regular expression whose first group is a case's patient")
    parser.add_argument("--patient-table", type=Path, help="a CSV file with the columns case and patient")


def _add_predictor_options(parser: Parser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument("--precision", choices=("auto", "fp32"), help="auto selects the device's fastest type")
    flips = ("left_right", "up_down", "transpose")
    parser.add_argument("--flips", nargs="*", choices=flips, help="average over these trained flips")
    parser.add_argument("--ensemble", nargs="+", type=Path, metavar="RUN", help="average with these runs or studies")
    parser.add_argument("--units", choices=("hu", "hu+1024"), help="CT: the units of the values (default: detected)")


def _add_segment_arguments(parser: Parser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="files, directories or zip archives")
    parser.add_argument("--bundle", required=True, action="append", help=f"{_ENSEMBLE_BUNDLE_HELP}; repeatable")
    _add_output_option(parser)
    _add_overwrite_option(parser)
    _add_predictor_options(parser)
    parser.add_argument("--mpp", type=float, help="histology: the inputs' microns per pixel (default: from the slide)")
    parser.add_argument("--model-mpp", type=float, help="histology: the microns per pixel of the training images")
    parser.add_argument("--probabilities", action="store_true", help="also write <name>_prob.nii.gz")
    parser.add_argument("--formats", nargs="+", choices=("nrrd", "dicom"), help="also write .seg.nrrd or DICOM SEG")
    _add_report_option(parser)


def _add_train_arguments(parser: Parser) -> None:
    parser.add_argument("--bundle", required=True, help=_BUNDLE_HELP)
    _add_data_option(parser, required=False)
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="the run directory (default: under runs/)")
    parser.add_argument("--overlay", help="a config name, such as paper, or a JSON file to merge over train.json")
    _add_set_option(parser)


def _add_evaluate_arguments(parser: Parser) -> None:
    parser.add_argument("--bundle", required=True, help=_ENSEMBLE_BUNDLE_HELP)
    _add_data_option(parser)
    _add_output_option(parser)
    _add_overwrite_option(parser)
    parser.add_argument("--cases", choices=("unseen", "validation", "test", "all"), help="default: unseen")
    parser.add_argument("--save-masks", action="store_true", help="write the predicted masks to OUT/masks")
    _add_protocol_option(parser)
    _add_predictor_options(parser)
    _add_report_option(parser)
    _add_set_option(parser)


def _add_score_arguments(parser: Parser) -> None:
    parser.add_argument("pred", type=Path, metavar="PRED", help="a predicted mask, or a directory of them")
    parser.add_argument("ref", type=Path, metavar="REF", help="a reference mask, a directory of them, or a dataset")
    _add_output_option(parser)
    _add_overwrite_option(parser)
    parser.add_argument("--bundle", help=f"defines the structures and their ids; {_BUNDLE_HELP}")
    help_text = "with --bundle: whether predictions hold its ids or the references' values (default: whichever fits)"
    parser.add_argument("--pred-values", choices=("ids", "reference"), help=help_text)
    parser.add_argument("--cases", choices=("unseen", "all"), help="with --bundle (default: unseen)")
    parser.add_argument("--lesions", nargs="+", type=int, metavar="VALUE", help="without --bundle: the lesions' values")
    _add_protocol_option(parser)
    _add_report_option(parser)
    _add_patient_options(parser)


def _add_new_arguments(parser: Parser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="the directory of the new bundle")
    _add_data_option(parser)
    parser.add_argument("--like", help=f"start from this bundle's weights; {_BUNDLE_HELP}")
    _add_patient_options(parser)


def _add_study_arguments(parser: Parser) -> None:
    parser.add_argument("--bundle", required=True, help=_BUNDLE_HELP)
    _add_data_option(parser)
    _add_output_option(parser)
    parser.add_argument("--preset", help="a name in the bundle's studies.json, or a JSON file (default: the first)")
    parser.add_argument("--folds", nargs="+", type=int, help="override the preset's folds")
    parser.add_argument("--seeds", nargs="+", type=int, help="override the preset's seeds")
    parser.add_argument("--cases", choices=("validation", "test"), help="the cases to score (default: validation)")
    parser.add_argument("--overlay", help="the name of a config to merge over train.json, such as paper")
    _add_set_option(parser)


def _add_label_arguments(parser: Parser) -> None:
    parser.add_argument("--bundle", required=True, help=_BUNDLE_HELP)
    parser.add_argument("--studies", required=True, type=Path, help="the directory of scans and submitted masks")
    parser.add_argument("--app", type=Path, help="the directory for the served copy and its runs (default: label_app)")
    parser.add_argument("--port", type=int, help="on 127.0.0.1 (default: 8000)")


def _add_export_arguments(parser: Parser) -> None:
    parser.add_argument("--bundle", required=True, help=_BUNDLE_HELP)
    _add_output_option(parser)
    parser.add_argument("--url", help="the URL under which the files of models/ will be published")
    parser.add_argument("--no-onnx", dest="onnx", action="store_false", help="skip model.onnx")


@dataclass(frozen=True)
class _Command:
    summary: str
    example: str
    function_name: str
    add_arguments: Callable[[Parser], None] | None = None
    trains: bool = False


_COMMANDS = {
    "segment": _Command(
        "Segment scans with a bundle.", "scans/ --bundle synapse -o masks", "segment", _add_segment_arguments
    ),
    "train": _Command(
        "Train a bundle on a dataset. The same command resumes the run.",
        "--bundle my_bundle --data DATA -o run --set epochs=10",
        "train_bundle",
        _add_train_arguments,
        trains=True,
    ),
    "evaluate": _Command(
        "Segment a labelled dataset with a bundle, and score the masks.",
        "--bundle run --data DATA -o scores --save-masks",
        "evaluate_bundle",
        _add_evaluate_arguments,
    ),
    "bundles": _Command("List the shipped bundles, with their structures, scores and terms.", "", "print_bundles"),
    "score": _Command(
        "Score any model's masks against references.", "masks/ DATA -o scores", "score_masks", _add_score_arguments
    ),
    "new": _Command(
        "Check a dataset and write a bundle for it.", "my_bundle --data DATA", "create_bundle", _add_new_arguments
    ),
    "study": _Command(
        "Train and compare folds, seeds and variants of a bundle.",
        "--bundle lits --data DATA -o study --preset ablation --set epochs=10",
        "run_study",
        _add_study_arguments,
        trains=True,
    ),
    "label": _Command(
        "Serve a bundle to 3D Slicer or QuPath with MONAI Label.",
        "--bundle synapse --studies scans/",
        "serve_bundle",
        _add_label_arguments,
    ),
    "export": _Command(
        "Write a bundle for the model zoo, with TorchScript and ONNX.",
        "--bundle run -o exported",
        "export_bundle",
        _add_export_arguments,
    ),
}


def create_parser() -> Parser:
    """Return the parser of all subcommands. Omitted options are absent from its result, so defaults stand once."""
    parser = Parser("hbformer", description="Run and create HBFormer bundles. For research only.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=f"example:\n  hbformer {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if command.add_arguments:
            command.add_arguments(subparser)
    return parser


def _import_command(name: str) -> Callable[..., object]:
    """Import a subcommand with garbage collection off, which would spend a second on MONAI's permanent objects."""
    gc.disable()
    try:
        return getattr(import_module(f"hbformer_components.commands.{name}"), _COMMANDS[name].function_name)
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return its exit status."""
    options = vars(create_parser().parse_args(arguments))
    name = options.pop("command")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hbformer_components").setLevel(logging.INFO)
    keep_freed_memory(large_blocks=_COMMANDS[name].trains)
    try:
        _import_command(name)(**options)
    except BrokenPipeError:
        # The reader of standard output, such as `head`, has exited.
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if (message := describe_error(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        return _INTERRUPTED_STATUS if isinstance(error, KeyboardInterrupt) else 1
    return 0


def run() -> NoReturn:
    """Run `main` as a process, and exit after the libraries' exit handlers but before the interpreter's teardown.

    In that teardown Triton reports the frozen objects as leaks, and unfreezing them first would take a second.
    """
    status = None

    @atexit.register
    def exit_without_teardown() -> None:
        if status is not None:
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.flush()
            os._exit(status)

    configure_process()
    status = main()
    sys.exit(status)
