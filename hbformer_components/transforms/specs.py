"""The interface of a preprocessing spec: how an image becomes the inputs of a network."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from monai.bundle import ConfigParser

from hbformer_components.bundle.entries import SPEC_KEYS
from hbformer_components.errors import ConfigError
from hbformer_components.io import Scan


class PreprocessingSpec(ABC):
    """Owns the shapes, the description and the metadata of one way to cut images into network inputs.

    Attributes:
        supports_slides: whether whole slides can be streamed.
        channels: the channel count of an image.
    """

    supports_slides: ClassVar[bool] = False
    channels: int

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one training input, (C, *spatial)."""

    @property
    def in_channels(self) -> int:
        """The channel count of a network input."""
        return self.input_shape[0]

    @property
    def expected_modality(self) -> str | None:
        """The DICOM modality that images must have if they state one, or None to accept any."""
        return None

    @property
    def has_intensity_window(self) -> bool:
        """Whether the spec needs images in physical units, as opposed to scaling each one by its own values."""
        return False

    @abstractmethod
    def validate_scan(self, scan: Scan, units: str | None = None) -> Scan:
        """Return `scan` in the expected units. Raises `IncompatibleInputError` if it does not suit this spec."""

    @abstractmethod
    def describe_steps(self, config: Mapping[str, Any]) -> list[str]:
        """Describe the steps from an image to the network's input, and from its output to a mask."""

    @abstractmethod
    def update_data_format(self, data_format: dict[str, Any], config: Mapping[str, Any]) -> None:
        """Update the metadata's `network_data_format` in place, to match the inference config `config`."""


def create_spec(config: Mapping[str, Any]) -> PreprocessingSpec:
    """Instantiate the preprocessing spec of an inference or training config."""
    for key in SPEC_KEYS:
        if key in config:
            return ConfigParser({key: dict(config[key])}).get_parsed_content(key)
    raise ConfigError(f"The config has no preprocessing spec. Expected one of the entries {list(SPEC_KEYS)}.")
