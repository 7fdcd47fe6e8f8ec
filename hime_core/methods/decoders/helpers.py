"""The other models that a user may name for an arm: a detector, and a model that rewrites."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from hime_core.common.errors import HimeError
from hime_core.common.progress import heartbeat
from hime_core.engine.values import PhotoPrompt

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM

KEY_VARIABLE = "HIME_REWRITER_API_KEY"


def _plain_address(url: str | None) -> str | None:
    if url and (not url.startswith(("http://", "https://")) or "@" in url or "?" in url):
        raise ValueError(f"give an http or https address with no key in it; the key is read from {KEY_VARIABLE}")
    return url


DetectorName = Annotated[str | None, BeforeValidator(lambda name: None if str(name).lower() == "none" else name)]
Address = Annotated[str | None, AfterValidator(_plain_address)]  # it is part of the arm's name, and so of every report


def load_detector_of(name: str | None) -> Any:
    from hime_core.judging.grounding import load_any_detector

    return name and load_any_detector(name)


@cache
def load_rewriter(name: str | None, url: str | None) -> Any:
    """A hosted model, a vision-language model that runs here, or None."""
    if url and not name:
        raise HimeError("An arm with `url` also needs `rewriter`, the model's name at that endpoint.")
    if name and url:
        from hime_core.models.hosted import HostedModel

        return HostedModel(url, name, "rewriter", KEY_VARIABLE)
    from hime_core.engine.vlm import load

    return name and load(name)


def replies(name: str, url: str | None, prompts: Sequence[PhotoPrompt], limit: int, sees: bool) -> list[str]:
    """The rewriter's reply to each prompt. A hosted one is sent the photo only if it `sees`."""
    if url is None:
        local: VLM = load_rewriter(name, url)
        return [reply.text for reply in next(local.answer(local.encode_all(prompts), [None], limit))]
    texts = []
    for asked in prompts:
        heartbeat()
        texts.append(load_rewriter(name, url).ask(asked.prompt, asked.image if sees else None).strip())
    return texts


def unload_helpers() -> None:
    from hime_core.judging.checker import load_detector
    from hime_core.judging.grounding import load_any_detector

    for loader in (load_rewriter, load_any_detector, load_detector):
        loader.cache_clear()
