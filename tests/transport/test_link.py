import random
from collections import Counter

import lz4.block
import pytest

from seqloader import wire
from seqloader.client.dispatcher import Dispatcher, Terrain
from seqloader.transport.base import Answered, Joined, Lane, Left
from seqloader.transport.channel import PROTOCOL, Channel, GapError, Message
from seqloader.transport.link import Link
from seqloader.worker.messages import Answer, Cost, Order
from tests.cluster.mutants import garbled, mutated

LANES = [Lane("h", 0), Lane("h", 1)]
BLOCK = bytes(range(8)) * 50
ANSWER = Answer(1, None, (3,), Cost())


def order_for(number, *episodes):
    return Order(number, [(0, 0, it, 0, 1, 0) for it in episodes], 1, False, None)


def opened():
    """A link with one open order, and the host's end of its session."""
    link, host = Link("h", 7, now=0, patience=4), Channel(7)
    assert link.received(host.wrap("welcome", (0, 5), "c"), None, 0) == [
        Joined(lane, "c") for lane in LANES
    ]
    link.order(0, order_for(1, 3), len(BLOCK), bytes)
    return link, host


def test_a_channel_takes_each_message_once_and_in_order():
    sender, receiver = Channel(7), Channel(7)
    first, second, third = (Message.parse(sender.wrap("ping").pack()) for _ in range(3))
    assert [receiver.accept(it) for it in (first, first, Channel(8).wrap("ping"))] == [1, 0, 0]
    with pytest.raises(GapError):
        receiver.accept(third)
    assert receiver.accept(second)


@pytest.mark.parametrize("payload", [BLOCK, lz4.block.compress(BLOCK, store_size=False)])
def test_a_block_comes_raw_or_packed(payload):
    link, host = opened()
    (event,) = link.received(host.wrap("answer", 0, ANSWER), memoryview(payload), 0)
    assert (event.lane, event.answer, bytes(event.block)) == (LANES[0], ANSWER, BLOCK)


@pytest.mark.parametrize(
    "payload", [None, BLOCK[:-1], BLOCK + b"x", lz4.block.compress(BLOCK[:-1], store_size=False)]
)
def test_a_block_of_another_size_ends_the_session(payload):
    link, host = opened()
    events = link.received(host.wrap("answer", 0, ANSWER), payload and memoryview(payload), 0)
    assert events == [Left(lane) for lane in LANES]
    assert "malformed" in link.ended


def test_a_process_is_told_of_an_episode_once_and_its_successor_again():
    link, host = opened()
    link.order(0, order_for(2, 3, 4), 1, bytes)
    link.order(1, order_for(3, 3), 1, bytes)
    events = link.received(host.wrap("lost", 0, 1, (2, 4)), None, 0)
    assert events == [Left(LANES[0], (2, 4)), Joined(LANES[0], "c")]
    link.order(0, order_for(4, 3), 1, bytes)
    sent = [(*it.body[:2], list(it.body[-1])) for it in link.outbox[1:]]
    assert sent == [(0, 0, [3]), (0, 0, [4]), (1, 5, [3]), (0, 1, [3])]


def test_a_link_pings_and_gives_up_on_silence():
    link, host = opened()
    link.received(host.wrap("alive", 9), None, 3)
    assert (link.tick(6), link.outbox[-1].kind, link.progress) == ([], "ping", 9)
    assert link.tick(7.5) == [Left(lane) for lane in LANES]
    assert link.ended == "was silent for 4 s"
    assert link.received(host.wrap("answer", 0, ANSWER), memoryview(BLOCK), 8) == link.tick(9) == []


@pytest.mark.parametrize(
    ("protocol", "kind", "refused"),
    [(PROTOCOL, "reset", False), (PROTOCOL + 1, "refused", True), (PROTOCOL + 1, "alive", True)],
)
def test_only_a_refusal_is_final(protocol, kind, refused):
    link, _ = opened()
    assert len(link.received(Message(protocol, 7, 0, kind, ("why",)), None, 0)) == 2
    assert link.refused is refused


def test_no_reply_raises_or_upsets_the_dispatcher():
    rng, outcomes = random.Random(0), Counter()
    replies = [
        ("answer", 0, ANSWER),
        ("answer", 0, Answer(1, (0, "unreachable", "not there"), (), Cost())),
        ("lost", 0, 1, (1, 3)),
        ("result", 1, (0, "refused", "no")),
        ("alive", 1),
        ("welcome", (0,), "c"),
        ("reset", "bye"),
    ]
    for _ in range(4000):
        link, host = opened()
        message = host.wrap(*rng.choice(replies))
        data = wire.pack(message._replace(body=mutated(message.body, rng)))
        try:
            message = Message.parse(data if rng.random() < 0.7 else garbled(message.pack(), rng))
        except wire.MalformedError:
            outcomes["unreadable"] += 1
            continue
        _apply(link.received(message, memoryview(BLOCK), 0), link)
        outcomes["ended" if link.ended else "accepted"] += 1
    assert len(outcomes) == 3
    assert min(outcomes.values()) > 200


def _apply(events, link):
    dispatcher = Dispatcher(Terrain(range(5), [1] * 5))
    for lane in LANES:
        dispatcher.joined(lane, "c")
    dispatcher.submit(None, order_for(1, 3).spans)
    dispatcher.assign()
    for event in events:
        assert event.lane in LANES
        if isinstance(event, Answered):
            sum(event.answer.cost)
            dispatcher.answered(event.lane, event.answer)
        else:
            (dispatcher.joined if isinstance(event, Joined) else dispatcher.left)(*event)
    dispatcher.assign()
    assert dispatcher.lanes == (0 if link.ended else 2)
