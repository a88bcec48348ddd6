"""The flags of `muster run`. `tests/launcher` has what it does."""

import pytest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hosts 2", "--hosts needs --rendezvous"),
        ("--grow", "--grow needs --rendezvous"),
        ("--hosts 3:2 --rendezvous job", "MIN:MAX, such as 12:16, but is '3:2'"),
        ("--hosts 0 --rendezvous job", "but is '0'"),
        ("--hosts a,b --rendezvous job", "but is 'a,b'"),
        ("--rendezvous http://job", "must be a path, gs://"),
        ("--rendezvous job --host-timeout 0.1", "at least 1 second"),
        ("--hang-timeout nan", "--hang-timeout must be at least"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(
    tmp_path, monkeypatch, cli, flags, message
):
    monkeypatch.chdir(tmp_path)
    result = cli("run", *flags.split(), __file__)
    assert result.returncode == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())
