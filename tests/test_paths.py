"""One rule for every path: `~` is the home folder, a mangled URL is refused, and a later chdir moves nothing."""

import math
import os
from pathlib import Path

import pytest

from disttrain import ConfigurationError
from disttrain.checkpoint import export_weights, load_weights
from disttrain.cli import main
from disttrain.handlers import Checkpoint, Profiler, TensorboardLogger
from tests.support import toy_batches, toy_trainer


@pytest.fixture
def places(tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("home", "first", "later")]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setenv("HOME", str(folders[0]))
    monkeypatch.chdir(folders[1])
    return folders


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("root", ["~/x", "x"])
def test_files_go_where_the_path_pointed_when_it_was_given(places, kind, root):
    home, first, later = places
    trainer, resumed, moved = toy_trainer(), toy_trainer(), toy_trainer()
    Checkpoint(kind(f"{root}/saved")).attach(trainer)
    Checkpoint(kind(f"{root}/again"), resume=kind(f"{root}/saved")).attach(resumed)
    Profiler(kind(f"{root}/profile"), skip=0, updates=1).attach(trainer)
    moved.run_dir = kind(f"{root}/moved")
    data = toy_batches([1], [math.nan])
    with TensorboardLogger(kind(root)) as logger:
        logger.watch(trainer)
        os.chdir(later)
        trainer.run(data)
    assert resumed.run(data).iteration == 2 and resumed.weights.full("w").item() == -1
    moved.run(data)
    os.chdir(first)
    export_weights(trainer, kind(f"{root}/live.safetensors"))
    load_weights(moved.model, kind(f"{root}/saved"))
    assert main(["export", f"{root}/saved", f"{root}/stored.safetensors"]) == 0
    assert main(["report", root, f"--html={root}/page.html"]) == main(["init", f"{root}/new"]) == 0
    base = home if root.startswith("~") else first
    written = ["profile/rank-0.json", "incidents/*.json", "moved/incidents/*.json", "events.*", "saved/update-*"]
    for pattern in [*written, "again", "live.safetensors", "stored.safetensors", "page.html", "new/train.py"]:
        assert list((base / "x").glob(pattern)), pattern
    assert [path for folder in places for path in folder.iterdir()] == [base / "x"]


@pytest.mark.parametrize("url", ["s3:/x", Path("s3://x"), Path("gs://bucket/x")])
def test_a_url_that_has_lost_a_slash_is_refused_everywhere(places, capsys, url):
    trainer = toy_trainer()
    for use in (
        TensorboardLogger,
        Profiler,
        Checkpoint,
        lambda path: Checkpoint("a", resume=path),
        lambda path: export_weights(trainer, path),
        lambda path: load_weights(trainer.model, path),
        lambda path: setattr(trainer, "run_dir", path),
    ):
        with pytest.raises(ConfigurationError, match="local or mounted"):
            use(url)
    commands = [["init", url], ["report", url], ["report", ".", "--html", url]]
    for command in [*commands, ["export", url, "a.safetensors"], ["export", ".", f"{url}.safetensors"]]:
        assert main([str(part) for part in command]) == 2 and "local or mounted" in capsys.readouterr().err
    assert not [path for folder in places for path in folder.iterdir()]
