"""A MONAI Label app that also answers the region requests of QuPath's plug-in, with polygons."""

from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.infer.bundle import BundleInferTask
from monailabel.tasks.train.bundle import BundleTrainTask
from monailabel.utils.others.generic import get_bundle_models, name_to_device
from monailabel.utils.others.pathology import create_asap_annotations_xml, create_dsa_annotations_json

from hbformer_components.inferers.wsi.regions import outline_region
from hbformer_components.labels import get_label_colour

_ANNOTATION_WRITERS = {"asap": create_asap_annotations_xml, "dsa": create_dsa_annotations_json}


class TissueTask(BundleInferTask):
    """Inference with a histology bundle, for 2D images and for regions of slides."""

    def info(self) -> dict[str, Any]:
        return super().info() | {"pathology": True}

    def annotate_region(self, path: Path, request: dict[str, Any]) -> dict[str, Any]:
        """Return the exterior contours in the requested region, by class. Label's formats cannot store holes."""
        request = self.config() | request
        inferer = self.inferer()
        network = self._get_network(name_to_device(request["device"]), request)
        contours = defaultdict(list)
        for outline in outline_region(path, request["location"], request["size"], inferer, network, request.get("mpp")):
            if outline.polygon.area >= request["min_poly_area"]:
                contours[outline.class_index + 1].append(np.round(outline.polygon.exterior.coords[:-1], 1).tolist())
        names = {class_id: _escape_text(inferer.classes.get_name(class_id), request["output"]) for class_id in contours}
        return {
            "elements": [{"label": name, "contours": contours[class_id]} for class_id, name in names.items()],
            "labels": {name: get_label_colour(class_id) for class_id, name in names.items()},
        }


class TissueApp(MONAILabelApp):
    """Serves and trains histology bundles like the stock `monaibundle` app, and adds region inference."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.models = get_bundle_models(app_dir, conf)
        super().__init__(app_dir, studies, conf, name="HBFormer bundles: histology")

    def init_infers(self) -> dict[str, TissueTask]:
        return {name: TissueTask(path, self.conf) for name, path in self.models.items()}

    def init_trainers(self) -> dict[str, BundleTrainTask]:
        return {name: BundleTrainTask(path, self.conf) for name, path in self.models.items()}

    def infer_wsi(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Process the region as a whole. The base method splits contours at tile borders, and requires a GPU."""
        task = self._infers[request["model"]]
        image = request["image"]
        # `image` is the path of an upload, or an id in the datastore.
        path = Path(image if Path(image).is_file() else (datastore or self.datastore()).get_image_uri(image))
        result = {key: request[key] for key in ("model", "location", "size")} | {
            "name": request["model"],
            "description": _escape_text(task.description, request["output"]),
            "annotations": [{"annotation": task.annotate_region(path, request)}],
        }
        write_annotations = _ANNOTATION_WRITERS.get(request["output"])
        return {"file": write_annotations(result)[0] if write_annotations else None, "params": result}


def _escape_text(text: str, output_format: str) -> str:
    """Escape `text` for ASAP's XML, which Label's writer does not do."""
    return escape(text) if output_format == "asap" else text
