"""An estimator's pickle: parameters and plain data, which name no class but the estimator."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cmtp2_ext._data.features import FeatureEncoder
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.nn.classification import ClassNetwork, NominalNetwork, OrdinalNetwork
from cmtp2_ext.nn.mixture import MixtureNetwork
from cmtp2_ext.nn.monotone import MonotoneBackbone


class PickleFormat(ABC):
    """Converts the attributes of one estimator class to and from its numbered format."""

    version: ClassVar[int]

    def to_plain_state(self, attributes: dict[str, Any]) -> dict[str, Any]:
        state: dict[str, Any] = attributes | {"format": self.version}
        if network := state.get("_network"):
            state |= state.pop("_encoder").to_state()
            state["_network"] = {
                "directions": network.directions,
                "categories": network.categories,
                "ramps": network.ramps,
                "width": network.width,
                "members": network.members,
                **self.get_head_options(network),
                "arrays": {name: value.numpy() for name, value in network.state_dict().items()},
            }
        return state

    def from_plain_state(self, state: dict[str, Any], estimator_name: str) -> dict[str, Any]:
        attributes = dict(state)
        if (version := attributes.pop("format")) > self.version:
            raise ValueError(
                f"this {estimator_name} is stored in format {version}, but this version of "
                f"cmtp2_ext reads up to format {self.version}; upgrade cmtp2_ext"
            )
        attributes = self.migrate_state(attributes, version)
        if options := dict(attributes.get("_network", {})):
            arrays = options.pop("arrays")
            tensors = {name: torch.tensor(value, device="cpu") for name, value in arrays.items()}
            network = self.build_network(tensors, generator=torch.Generator(), **options).double()
            network.load_state_dict(tensors)
            attributes["_network"] = network.requires_grad_(False)
            attributes["_encoder"] = FeatureEncoder.pop_state(attributes)
        return attributes

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Return a state of format ``version`` in the current format."""
        return state

    @abstractmethod
    def get_head_options(self, network: Any) -> dict[str, Any]:
        """Return the options of :meth:`build_network` that describe the network's head."""

    @abstractmethod
    def build_network(self, tensors: dict[str, Tensor], **options: Any) -> MonotoneBackbone:
        """Return an untrained network whose ``state_dict`` has the shapes of ``tensors``."""


class RegressorFormat(PickleFormat):
    """Format 1 has one logistic component and no point mass. Format 2 adds both, and bounds."""

    version = 2

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        if version > 1:
            return state
        state = state | {"bounds": None}
        if network := state.get("_network"):
            arrays = network["arrays"] | {
                "head.link": np.zeros((3, 1)),
                "head.slope_factors": np.ones_like(network["arrays"]["head.spikes"]),
                "head.log_sharpness": np.zeros(()),
                "head.log_spread": np.zeros(()),
            }
            state["_network"] = network | {"arrays": arrays}
            state["outlier_indices_"] = np.empty(0, np.int64)
        return state

    def get_head_options(self, network: MixtureNetwork) -> dict[str, Any]:
        return {name: getattr(network.head, name) for name in ("component_count", "point_mass_bin")}

    def build_network(self, tensors: dict[str, Tensor], **options: Any) -> MixtureNetwork:
        return MixtureNetwork(grid=Grid(tensors["head.thresholds"]), **options)


class ClassifierFormat(PickleFormat):
    """Format 1 has an ordinal or a nominal network."""

    version = 1

    def get_head_options(self, network: ClassNetwork) -> dict[str, Any]:
        return {"is_ordinal": isinstance(network, OrdinalNetwork)}

    def build_network(self, tensors: dict[str, Tensor], **options: Any) -> ClassNetwork:
        network_type = OrdinalNetwork if options.pop("is_ordinal") else NominalNetwork
        return network_type(class_count=len(tensors["head.thresholds"]), **options)
