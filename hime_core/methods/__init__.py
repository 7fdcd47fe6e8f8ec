"""The ways to cut hallucination. Nothing outside this package asks which one it has."""

from collections.abc import Sequence
from typing import Any

from hime_core.common.errors import HimeError
from hime_core.editing.settings import Setting
from hime_core.engine.arms import Decoder
from hime_core.methods.base import Method
from hime_core.methods.decoders.blocklist import Blocklist
from hime_core.methods.decoders.checked import Checked
from hime_core.methods.decoders.dola import Dola
from hime_core.methods.decoders.halc import Halc
from hime_core.methods.decoders.lure import Lure
from hime_core.methods.decoders.opera import Opera
from hime_core.methods.decoders.vcd import Vcd
from hime_core.methods.decoders.woodpecker import Woodpecker
from hime_core.methods.grounded import Grounded
from hime_core.methods.hime import Hime
from hime_core.methods.nullu import Nullu
from hime_core.methods.random import Random

# A new method is one more entry here. The first is the one that is tuned by default.
METHODS: dict[str, Method] = {method.name: method for method in (Grounded(), Hime(), Nullu(), Random())}
# A new decoder is one entry here: its name in `--edit`, and its dataclass.
DECODERS: dict[str, type[Decoder]] = {
    "dola": Dola,
    "opera": Opera,
    "vcd": Vcd,
    "woodpecker": Woodpecker,
    "lure": Lure,
    "halc": Halc,
    "blocklist": Blocklist,
    "checked": Checked,
}
PAPER = Hime.name


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise HimeError(f"There is no method {name!r}; choose from {', '.join(METHODS)}.")
    return METHODS[name]


def label(setting: Setting) -> str:
    return find_method(setting.method).label(setting)


def table_arms(methods: Sequence[str], paper_beams: int) -> list[str]:
    """The rows of the paper's Table 1 and then ours, as far as a profile has their methods."""
    beams = f" beams={paper_beams}" * (paper_beams > 1)
    edits = {Nullu.name: f"{Nullu.name} paper{beams}", PAPER: f"{PAPER} paper{beams}", Grounded.name: Grounded.name}
    decoders = ["beams=3", "dola", "opera", "vcd", "woodpecker", "lure", "halc"]
    return [*decoders, *(text for name, text in edits.items() if name in methods), "checked"]


def controls(setting: Setting) -> list[dict[str, Any]]:
    """What an ablation compares a setting with: Nullu's own, and random directions of the same number and place."""
    return [{"method": Nullu.name}, {"method": Random.name, "k": setting.k, "layers": setting.layers}]
