"""Run the default model on the example photos, and store what it gives for the page's first screen.

Run `python -m scripts.store_examples` whenever the examples, the shipped profile or the marks change.
"""

import os

from hime_core.common import defaults
from hime_core.common.files import write_text
from hime_core.common.progress import Bar
from hime_ui.page import examples
from hime_ui.page.captions import Captioning
from hime_ui.page.model_pool import Loading, ModelPool
from hime_ui.page.session import Session
from hime_ui.page.studio import Studio


def main() -> None:
    os.environ["HIME_DTYPE"] = "float32"  # in which a caption does not depend on its batch
    studio, store = Studio(ModelPool(Loading(None, False, defaults.DETECTOR)), None, None, local=True), {}
    for path in Bar(examples.PATHS.values(), desc="Comparing"):
        session = Session(studio, path)
        task = Captioning.of(session)
        task.photo.caches.clear()
        task.run(session)
        captions = task.photo.written(task.model, [editing.arm for editing in task.editings], task.decoding)
        store[examples.key(path, session.profile)] = examples.Stored(
            decoding=task.decoding,
            settings=[editing.setting for editing in task.editings],
            captions=list(filter(None, captions)),
            findings=task.photo.caches[task.model].findings,
        )
    write_text(examples.STORE, examples.Store(comparisons=store).model_dump_json() + "\n")


if __name__ == "__main__":
    main()
