"""No sequence of keys crashes the viewer, even if they arrive faster than it handles them."""

import asyncio
import os
import random

import pytest
from textual.events import Key

from kprof.live.app import Viewer
from kprof.live.dialogs import Help
from support.live_viewer import ManualFeed, recording_a_solver

SLOW_SEEDS = range(2, int(os.environ.get("KPROF_TEST_EXAMPLES", 100)) // 12)
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
CHARACTERS = {"question_mark": "?", "slash": "/", "space": " ", "left_square_bracket": "["}
KEYS = [*CHARACTERS, *"12345678srpjkgGhx", "enter", "escape", "tab", "shift+tab", "backspace"]
KEYS += ["up", "down", "left", "right", "pageup", "pagedown", "home", "end", "f1", "ctrl+z"]
KEYS += ["question_mark", "escape", "slash"] * 4
QUITTING_KEYS = ["q", "q", "i", "ctrl+c", "ctrl+q", "enter", "escape", "question_mark"]


@pytest.fixture
def feed(clock):
    with recording_a_solver(clock):
        yield ManualFeed()


def send(viewer, bursts, size=(80, 24)):
    """Send each burst of keys at once, as a terminal does, until the viewer exits.

    A crash is raised here. Return the types of the dialogs that were open at the end.
    """

    async def run():
        async with viewer.run_test(size=size) as pilot:
            for keys in bursts:
                for key in keys:
                    character = CHARACTERS.get(key, key if len(key) == 1 else None)
                    viewer.post_message(Key(key, character))
                await pilot.pause(0)
                await pilot.pause(0)
                if viewer.return_code is not None:
                    break
            return [type(screen) for screen in viewer.screen_stack[1:]]

    dialogs = asyncio.run(run())
    assert not viewer.return_code
    return dialogs


def test_keys_that_arrive_together_close_the_help_once(feed):
    assert send(Viewer(feed), [["question_mark"], ["x", "x"]]) == []


def test_the_help_opens_once(feed):
    assert send(Viewer(feed), [["question_mark", "question_mark", "slash"]]) == [Help]


@pytest.mark.parametrize(("keys", "choice"), [("escape i", None), ("i q escape", "interrupt")])
def test_the_first_of_several_answers_to_the_question_counts(keys, choice, feed):
    viewer = Viewer(feed, owns_program=True)
    send(viewer, [["q"], keys.split()])
    assert viewer.return_value == choice


@pytest.mark.parametrize("seed", SEEDS)
def test_random_keys(seed, feed):
    pick = random.Random(seed)
    bursts = [pick.choices(KEYS, k=pick.randint(1, 6)) for _ in range(12)]
    bursts += [pick.choices(QUITTING_KEYS, k=pick.randint(1, 4)) for _ in range(4)]
    size = pick.choice([(80, 24), (30, 8), (5, 2)])
    send(Viewer(feed, owns_program=seed % 3 > 0), bursts, size)
