import pytest

from allsky.errors import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at postgresql://me:p@ss/w@db:5432/runs.", "at postgresql://db:5432/runs."),
        ("https://token@host/a", "https://host/a"),
        ("(https://host/a?signature=abc)", "(https://host/a)"),
        ("the key is opensesame1", "the key is $SOME_SECRET_KEY"),
        ("models:/first@best in s3://bucket/run@20", "models:/first@best in s3://bucket/run@20"),
    ],
)
def test_secrets_are_dropped_and_the_rest_stays(text, shown, monkeypatch):
    monkeypatch.setenv("SOME_SECRET_KEY", "opensesame1")
    assert without_secrets(text) == shown
