"""A quick check of what a dataset holds, where the whole contract would only be repeated."""

import numpy as np

from seqloader import open_episodes


def assert_holds(names, expected, **options):
    episodes = open_episodes(names, **options)
    found = [episodes.read(number) for number in range(len(episodes))]
    for steps, wanted in zip(found, expected, strict=True):
        assert steps.keys() == wanted.keys()
        for name, column in steps.items():
            words = episodes.vocabulary.get(name)
            assert np.array_equal(np.array(words)[column] if words else column, wanted[name]), name
