"""Whatever a visitor does, and whenever jobs end, the page shows what a new visitor with the same choices would see."""

from concurrent.futures import Future
from functools import partial

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import hime_core as hime
from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.common.progress import Progress, listening
from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.arms import answer
from hime_core.engine.values import PhotoPrompt
from hime_core.methods.decoders.vcd import Vcd
from hime_ui.page import examples, links
from hime_ui.page.captions import Captioning, columns
from hime_ui.page.choices import OwnProfile
from hime_ui.page.compare import correct
from hime_ui.page.controls import move
from hime_ui.page.keeping import Exporting
from hime_ui.page.ladder import EveryK
from hime_ui.page.layers import MeasuringPair
from hime_ui.page.model_pool import Loading, ModelPool
from hime_ui.page.server import build
from hime_ui.page.session import Session
from hime_ui.page.studio import Studio
from hime_ui.page.wiring import Lazy, Page

MANUAL = [EveryK, MeasuringPair, Exporting]
TYPED = st.sampled_from([None, "", -3, 0, 1, 2, 2.6, 999, "x", float("nan")])


class HeldJob:
    """The real work, which is done only when the test says so."""

    progress, seconds_left = Progress("Held"), None

    def __init__(self, work, wanted, queue):
        self.work, self.future = work, Future()

    def finish(self):
        try:
            self.future.set_result(self.work())
        except HimeError as error:
            self.future.set_exception(error)

    def result(self):
        return self.future.result()

    def stop(self):
        self.future.cancel()


@pytest.fixture(scope="module")
def studio(tiny_folder, profile_file):
    return Studio(ModelPool(Loading(None, False, None)), str(tiny_folder), profile_file, local=True)


def comparable(value):
    """Plots as their numbers, and files by their names."""
    value = value.make(*value.arguments) if isinstance(value, Lazy) else value
    if hasattr(value, "to_dict"):
        return repr(value.data)
    return value.rpartition("/")[2] if isinstance(value, str) and value.endswith(".zip") else value


def test_no_panel_is_ever_out_of_date(studio, samples, monkeypatch):
    monkeypatch.setattr("hime_ui.page.session.Job", HeldJob)
    wiring, photos = build(studio)[1], [str(sample.image) for sample in samples[:2]]

    def finish_all(session):
        session.settle(wiring.automatic)
        while session.jobs:
            for _, job in session.jobs.values():
                job.finish()
            session.settle(wiring.automatic)

    class Visitor(RuleBasedStateMachine):
        def do(self, action, *values):
            wiring.act(self.page.session, action, *values)

        @initialize()
        def arrive(self):
            self.page, self.browser = Page(Session(studio, photos[0])), {}
            self.page.session.choose(tokens=8, truthful="A dog.", hallucinated="A cat.")

        @rule(photo=st.sampled_from([*photos, None]))
        def choose_photo(self, photo):
            self.do(Session.choose_photo, photo)

        @rule(
            choice=st.sampled_from(
                [
                    *({"model": name} for name in (studio.first_model, f"{studio.first_model} ", "some/other")),
                    *({"prompt": prompt} for prompt in (defaults.PROMPT, "Say.", " ")),
                    *({"tab": tab} for tab in ("Compare", "Layers")),
                    *[{"decoder": "vcd"}, {"decoder": ""}, {"decoder_edited": True}],
                    *[{"tokens": 5}, {"tokens": None}, {"beams": 2}, {"layer": 0}, {"truthful": "A bus."}],
                ]
            )
        )
        def choose(self, choice):
            self.do(partial(Session.choose, **choice))

        @rule(slot=st.sampled_from(["paper", "grounded", "nullu"]))
        def choose_slot(self, slot):
            self.do(Session.choose_slot, slot)

        @rule(name=st.sampled_from(["k", "strength", "layers"]), one=TYPED, other=TYPED)
        def slide(self, name, one, other):
            self.do(move, [one, other] if name == "layers" else one, name)

        @rule(choice=st.sampled_from(["present", "absent"]), keep=st.booleans())
        def correct_first_object(self, choice, keep):
            named = [m.object for column in columns(self.page.session) for m in column.caption.mentions]
            self.do(correct, named[:keep], choice)

        @rule(last=st.booleans())
        def click_word(self, last):
            shown = enumerate(columns(self.page.session))
            places = [f"{n} {m.start}" for n, column in shown for m in column.caption.mentions] or [""]
            self.do(wiring.commands["word"], places[-last])

        @rule(kind=st.sampled_from(MANUAL), wait=st.booleans())
        def start(self, kind, wait):
            self.do(Session.start, kind)
            if wait:
                finish_all(self.page.session)

        @rule(cancel=st.booleans())
        def end_a_job(self, cancel):
            for kind, (_, job) in list(self.page.session.jobs.items())[:1]:
                self.do(Session.cancel, kind) if cancel else job.finish()

        @rule()
        def reload(self):
            self.page, self.browser = Page(self.page.session), {}

        @invariant()
        def unfinished_captions_are_never_another_settings(self):
            for component, own in wiring.changes(self.page).items():
                self.browser.setdefault(component, {}).update(own)
            session = self.page.session
            for column in columns(session):
                if column.caption.text:
                    vlm, (prompt, *limits) = studio.pool.vlm(studio.first_model), session.decoding
                    if column.slot == "decoded":
                        arm = hime.Arm("", session.editing().edit if session.choices.decoder_edited else None, Vcd())
                    else:
                        arm = hime.Arm("", column.slot and session.editing(column.slot).edit)
                    (expected,) = next(answer(vlm, [PhotoPrompt(session.photo.path, prompt)], [arm], *limits))
                    assert column.caption.text == expected.text

        def teardown(self):
            session, new = self.page.session, Session(studio)
            for kind in wiring.automatic:  # what was cancelled is asked for again
                if session.outcome(kind).error:
                    self.do(Session.start, kind)
                finish_all(session)
            new.choose_photo(session.photo and session.photo.path)
            new.choices, session.notice = session.choices.model_copy(), ""
            for kind in MANUAL:
                if (outcome := session.outcome(kind)).task and outcome.error:
                    self.do(Session.start, kind)
                if outcome.task and (outcome.result or outcome.error):
                    new.start(kind)
            finish_all(session), finish_all(new)
            self.unfinished_captions_are_never_another_settings()
            for component, own in wiring.draw(new).items():
                for name, value in own.items():
                    assert comparable(self.browser[component][name]) == comparable(value)

    limits = {"max_examples": 15, "stateful_step_count": 16, "deadline": None, "derandomize": True}
    run_state_machine_as_test(Visitor, settings=settings(**limits, suppress_health_check=list(HealthCheck)))


def test_every_example_is_stored_for_the_shipped_profile_and_for_no_other_way_of_loading():
    for quantize, expected in ((None, True), ("nf4", False)):
        shipped = Studio(ModelPool(Loading(quantize, False, defaults.DETECTOR)), None, None, local=False)
        assert {bool(Session(shipped, path).outcome(Captioning).result) for path in examples.PATHS.values()} == {
            expected
        }


def test_a_model_is_found_by_its_weights_and_a_wrong_name_is_explained(studio, tiny_folder):
    assert studio.profile(f"{tiny_folder}/.") is studio.started_with
    with pytest.raises(HimeError, match="neither a folder nor a Hub name"):
        studio.profile("~nobody/no/such/folder")
    with pytest.raises(HimeError, match="no profile for"):
        links.follow(Session(studio), "?model=some/other")


@pytest.mark.usefixtures("one_candidate")
def test_a_calibration_is_one_bar_that_never_goes_back(vlm, samples, tmp_path):
    heard = []
    with listening(lambda progress: heard.append(progress.fraction or 0)):
        hime.calibrate(vlm, samples, tmp_path, detector=None)
    assert heard == sorted(heard)
    assert {int(10 * fraction) for fraction in heard} >= set(range(9))


def test_marks_follow_the_calibration_of_the_profile_in_use(studio, profile, samples, tmp_path):
    session, confidences = Session(studio, str(samples[0].image)), []
    profile.recording(marks=MarkCalibration(slope=0.01, intercept=-5, claims=20)).save(tmp_path / "own")
    for profiles in ({}, {studio.first_model: OwnProfile(tmp_path / "own", "own")}):
        session.choose(tokens=24, profiles=profiles)
        Captioning.of(session).run(session)
        confidences.append(max(mention.confidence for mention in columns(session)[0].caption.mentions))
    assert confidences[1] < 0.02 < confidences[0]
