"""The base class of the bundles' inferers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.utils import ensure_tuple
from torch import Tensor, nn

from hbformer_components.backends.predictor import FLIPS, Predictor
from hbformer_components.errors import ConfigError
from hbformer_components.inferers.prediction import Prediction
from hbformer_components.io import Scan, scan_from_tensor


class ScanInferer(Inferer):
    """A MONAI inferer that maps an image of any size to uint8 label ids on the same grid, in bounded memory.

    Args:
        flips: the flips to average over.
        trained_flips: the flips that the weights were trained with. None allows all.
        ensemble: see `Predictor`.
        precision: see `Predictor`.

    Raises:
        ConfigError: if one of `flips` is unknown, or is not among `trained_flips`.
    """

    supported_flips: Sequence[str] = tuple(FLIPS)

    def __init__(
        self,
        flips: str | Sequence[str],
        trained_flips: Sequence[str] | None,
        ensemble: Sequence[nn.Module],
        precision: str,
    ) -> None:
        self.flips = list(dict.fromkeys(ensure_tuple(flips)))
        self.ensemble = ensemble
        self.precision = precision
        allowed_flips = [flip for flip in self.supported_flips if trained_flips is None or flip in trained_flips]
        if rejected_flips := [flip for flip in self.flips if flip not in allowed_flips]:
            raise ConfigError(
                f"flips contains {rejected_flips[0]!r}, but these weights were trained only with the flips "
                f"{allowed_flips}. Other flips erase structures."
            )

    @abstractmethod
    def create_predictor(self, network: nn.Module) -> Predictor:
        """Return a predictor for `network` with this inferer's flips, ensemble and precision."""

    @abstractmethod
    def predict(self, scan: Scan, predictor: Predictor) -> Prediction:
        """Run `predictor` on the whole of `scan`."""

    def open_predictor(self, network: nn.Module | Predictor) -> AbstractContextManager[Predictor]:
        """Return a context with a predictor for `network`. An existing predictor is passed through and stays open."""
        return nullcontext(network) if isinstance(network, Predictor) else self.create_predictor(network)

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        """Map a batch of loaded images, (B, C, X, Y[, Z]), to uint8 label ids, (B, 1, X, Y[, Z])."""
        # MONAI Deploy passes a wrapper around its TorchScript module.
        network = getattr(network, "predictor", network)
        if not isinstance(inputs, MetaTensor) or not isinstance(network, nn.Module | Predictor):
            raise TypeError(f"Expected a MetaTensor and a torch module, got {type(inputs)} and {type(network)}.")
        with self.open_predictor(network) as predictor:
            scans = (scan_from_tensor(cast(MetaTensor, inputs[index])) for index in range(len(inputs)))
            masks = [torch.from_numpy(self.predict(scan, predictor).mask) for scan in scans]
        batch = masks[0] if len(masks) == 1 else torch.stack(masks)
        return MetaTensor(batch.reshape(len(masks), 1, *inputs.shape[2:])).copy_meta_from(inputs)
