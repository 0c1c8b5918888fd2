import pytest

from orchestrator.spec.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("96Gi", 96 * 2**30), ("8 GiB", 8 * 2**30), ("1.5TB", 1.5e12), ("512mi", 2**29), (4096, 4096), ("2e9", 2e9)],
)
def test_sizes_take_the_spellings_of_kubernetes_and_of_people(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "big", "-1Gi", "1,5Gi", "8 GiBs", "9" * 100])
def test_anything_else_is_not_a_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(("text", "seconds"), [("50ms", 0.05), ("2 S", 2), ("1m30s", 90), ("1.5 hours", 5400)])
def test_durations_take_several_units(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", [50, "2", "fast", "2 weeks", "-1s"])
def test_a_duration_without_a_known_unit_is_never_guessed(text):
    with pytest.raises(ValueError, match="give it a unit"):
        parse_duration(text)
