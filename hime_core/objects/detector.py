"""An object detector's evidence about a photo."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from hime_core import defaults
from hime_core.data.images import ImageLike, load_image
from hime_core.errors import HimeError, first_line
from hime_core.files import PathLike
from hime_core.models.checkpoint import find_checkpoint
from hime_core.models.hardware import best_device
from hime_core.objects.vocabulary import coco_vocabulary
