"""Which gains a model has, and whether they can be fitted here."""

from PIL import Image

from hime_core.common.errors import HimeError
from hime_core.editing.edit import Site
from hime_core.engine.hooks import linear_map
from hime_core.engine.vlm import VLM
from hime_core.methods.grounded import MAPS
from hime_core.methods.grounded.lessons import LONG_TOKENS
from hime_core.models.hardware import free_bytes
from hime_core.models.storage import NarrowLinear

_REMEDY = "Use `hime fit --no-grounded` or `hime tune --method hime`."


def first_layer(vlm: VLM) -> int:
    """The first quarter of the layers has the least to give, and leaving it out shortens each backward pass."""
    return len(vlm.layers) // 4


def gain_shape(vlm: VLM) -> tuple[int, int, int, int]:
    """Layers, maps, heads, and the channels of a head."""
    heads, (_, output) = vlm.decoder.config.num_attention_heads, linear_map(vlm.layers, Site(0, "o_proj"))
    return len(vlm.layers), len(MAPS), heads, output.in_features // heads


def working_bytes(vlm: VLM) -> int:
    """About how much memory one caption's pass needs beside the model."""
    config, layers = vlm.decoder.config, len(vlm.layers) - first_layer(vlm)
    tokens, size = len(vlm.encode(Image.new("RGB", (2048, 2048)))) + LONG_TOKENS, vlm.model.dtype.itemsize
    a_token = size * (12 * config.hidden_size + 3 * config.intermediate_size) + 8 * config.hidden_size
    attention_maps = size * config.num_attention_heads * tokens * (vlm.device.type == "cpu")
    logits = 10 * 4 * LONG_TOKENS * config.vocab_size
    widened = sum(size * part.weight.numel() for part in vlm.model.modules() if isinstance(part, NarrowLinear))
    return layers * tokens * (a_token + attention_maps) + logits + widened


def require_room(vlm: VLM) -> None:
    """Raise if a layer lacks one of the maps, or if the fit would run out of memory."""
    for site in (Site(layer, matrix) for layer in range(len(vlm.layers)) for matrix in MAPS):
        try:
            linear_map(vlm.layers, site)
        except HimeError as error:
            raise HimeError(f"`grounded` cannot edit this model: {error} {_REMEDY}") from error
    if (needed := working_bytes(vlm)) > (free := free_bytes(vlm.device)):
        raise HimeError(
            f"Fitting `grounded` needs about {needed / 1e9:.1f} GB of {vlm.device.type} memory beside the model, and "
            f"{free / 1e9:.1f} GB is free. {_REMEDY}"
        )
