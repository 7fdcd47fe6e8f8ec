import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import bootstrap, entropy

import hime_core as hime
from hime_core.analysis import his
from hime_core.analysis.inspection import direction_words, pair_scores


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 10**6))
def test_his_is_scipys_kl_and_its_complement_spans_zero_to_one(seed):
    p, q = np.random.default_rng(seed).integers(0, 50, (2, 4, his.BINS)).astype(float)
    scores = his.his(p, q)
    np.testing.assert_allclose(scores, entropy(p + 1, q + 1, axis=1))
    weights = his.complement(scores)
    assert (weights[scores.argmax()], weights[scores.argmin()]) == (0, 1)


def test_one_pairs_his_is_the_profile_of_that_pair_alone(vlm, samples):
    sample = samples[0]
    alone = hime.fit(vlm, [sample], methods=["hime", "nullu"])
    np.testing.assert_allclose(pair_scores(vlm, sample.image, sample.truthful, sample.hallucinated).his, alone.his)


def test_a_tokens_own_embedding_reads_as_that_token(vlm):
    row = vlm.model.get_output_embeddings().weight[vlm.answer_ids("dog")[0]]
    ((words, _),) = direction_words(vlm, row[None])
    assert words[0] == "dog"


def test_the_interval_is_scipys_percentile_bootstrap_over_pairs():
    rng = np.random.default_rng(0)
    p, q = (rng.poisson(np.linspace(*ends, 10), (60, 10)).astype(float) for ends in ((5, 9), (9, 5)))
    low, high = bootstrap(
        (np.arange(60),), lambda rows: entropy(p[rows].sum(0) + 1, q[rows].sum(0) + 1), method="percentile", rng=0
    ).confidence_interval
    np.testing.assert_allclose(his.interval(p[:, None], q[:, None], 0)[:, 0], [low, high], atol=0.07 * (high - low))
