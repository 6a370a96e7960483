from tests.compatibility import surface


def test_names_signatures_and_flags_are_as_released():
    """A line may gain an optional argument. None may go, and none comes by accident."""
    assert list(surface.lines()) == surface.PINNED.read_text().splitlines()
