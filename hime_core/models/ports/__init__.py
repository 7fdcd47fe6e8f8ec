"""Models that transformers lacks, loaded from their released files onto its classes. One file each."""

from hime_core.models.checkpoint import Checkpoint
from hime_core.models.ports.llama import Port
from hime_core.models.ports.minigpt4 import MiniGpt4
from hime_core.models.ports.mplug_owl2 import MplugOwl2


def find_port(checkpoint: Checkpoint) -> type[Port] | None:
    return next((port for port in (MiniGpt4, MplugOwl2) if port.recognises(checkpoint)), None)
