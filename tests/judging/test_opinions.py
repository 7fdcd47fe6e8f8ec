import pytest

import hime_core as hime
from hime_core.common.files import ASSETS
from hime_core.judging.opinions import second_opinions


@pytest.mark.real
def test_a_real_model_affirms_the_cat_and_denies_a_giraffe():
    vlm = hime.load("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu")
    opinions = second_opinions(vlm, ASSETS / "examples" / "cat.jpg", ["cat", "giraffe"])
    assert opinions["giraffe"] < 0.5 < opinions["cat"]
