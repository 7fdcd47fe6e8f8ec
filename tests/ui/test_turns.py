import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st

from hime_core import HimeError
from hime_core.common.defaults import MAX_QUEUE
from hime_ui.page.turns import FairQueue


def order_of_service(identities):
    """All arrive, in order, while another job runs. Returns the indices that were served."""
    queue, served = FairQueue(), []

    def ask(index, arrived):
        try:
            with queue.turn(identities[index], arrived.set):
                served.append(index)
        except HimeError:
            arrived.set()

    with ThreadPoolExecutor(len(identities)) as pool, queue.turn(("first", "", ""), lambda: None):
        for index in range(len(identities)):
            pool.submit(ask, index, arrived := threading.Event())
            arrived.wait()
    return served


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xy"), st.sampled_from("12")), min_size=1))
def test_all_are_served_and_no_address_twice_before_each_once(identities):
    served, addresses = order_of_service(identities), {address for address, _, _ in identities}
    assert sorted(served) == list(range(len(identities)))
    assert {identities[index][0] for index in served[: len(addresses)]} == addresses


def test_a_full_queue_turns_away_the_client_that_filled_it():
    served = order_of_service([("flood", "x", str(n)) for n in range(MAX_QUEUE + 5)] + [("visitor", "x", "1")])
    assert len(served) == MAX_QUEUE
    assert MAX_QUEUE + 5 in served[:2]
