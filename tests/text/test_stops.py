import random

import pytest

from rorqual.text.stops import Stops


def shown(stops, texts):
    pieces = []
    for token, text in enumerate(texts):
        pieces += stops.feed(token, text)
        if stops.matched:
            break
    return "".join(text for _, text in pieces + stops.flush())


@pytest.mark.parametrize("keep", [False, True])
def test_the_text_ends_at_the_first_stop_however_it_is_tokenized(keep):
    rng = random.Random(1)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=14))
        strings = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(2)]
        cuts = sorted(rng.choices(range(15), k=rng.randrange(8)))
        tokens = [text[a:b] for a, b in zip([0, *cuts], [*cuts, 14])]

        expected, matched = text, None
        for end in range(15):
            if found := [string for string in strings if text[:end].endswith(string)]:
                matched = max(found, key=len)
                expected = text[: end if keep else end - len(matched)]
                break
        stops = Stops(strings, keep=keep)
        assert (shown(stops, tokens), stops.matched) == (expected, matched)


def test_only_a_possible_start_is_held_back():
    stops = Stops(["END"])
    assert stops.feed(1, "an Eel") == [(1, "an Eel")]
    assert stops.feed(2, " EN") == []
    assert stops.feed(3, "TER") == [(2, " EN"), (3, "TER")]


def test_a_stop_counts_only_if_it_ends_while_armed():
    stops = Stops(["ab"])
    stops.feed(0, "aba", armed=False)
    assert stops.matched is None
    assert stops.feed(1, "b") == [(0, "ab"), (1, "")]
