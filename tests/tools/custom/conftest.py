import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Discovery must not find the tools of whoever runs the tests."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home" / ".config"))
    return tmp_path / "home"
