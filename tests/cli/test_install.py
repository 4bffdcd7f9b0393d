"""`disttrain init`, and installing into a clean environment outside the checkout."""

import os
import runpy
import shutil
import sys
import venv
import warnings

import pytest

from disttrain import DisttrainWarning
from disttrain.cli import main
from tests.docs.test_tutorial import follow_the_tutorial
from tests.launching import ROOT, environment, free_port, run
from tests.layouts import MAIN
from tests.ranks import on_ranks

SHIPPED = {path.name: path.read_bytes() for path in (ROOT / "configs").iterdir() if path.is_file()}


def configs_in(folder):
    return {path.name: path.read_bytes() for path in (folder / "configs").iterdir()}


def test_init_writes_the_configs_and_may_be_repeated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("disttrain.cli.init.gpu_count", lambda: 0)
    assert main(["init"]) == main(["init"]) == main(["init", "new/folder"]) == 0
    assert configs_in(tmp_path) == configs_in(tmp_path / "new/folder") == SHIPPED


def test_init_keeps_the_users_files_unless_forced(tmp_path, capsys):
    (tmp_path / "train.py").write_text("mine")
    assert main(["init", str(tmp_path)]) == 2 and "--force" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert main(["init", str(tmp_path / "train.py")]) == 2 and "must be a folder" in capsys.readouterr().err
    assert main(["init", str(tmp_path), "--force"]) == 0
    assert "create_supervised_trainer" in (tmp_path / "train.py").read_text()


def run_starter(folder, out):
    assert main(["init", str(folder)]) == 0
    runpy.run_path(str(folder / "train.py"))["main"](["--out", str(out), "--epochs", "2"])


@on_ranks(MAIN)
def test_the_starter_learns(ranks):
    warnings.simplefilter("error", DisttrainWarning)
    run_starter(ranks.tmp / str(ranks.rank), ranks.tmp / "run")
    assert ranks.rank or float(ranks.stdout.getvalue().split()[-1]) > 0.85


HELP = """
import contextlib, logging, sys
import disttrain.cli

with contextlib.suppress(SystemExit):
    disttrain.cli.main(["--help"])
assert "torch" not in sys.modules and logging.getLogger("disttrain").handlers
assert set(disttrain.__all__) <= set(dir(disttrain)) and not hasattr(disttrain, "no_such_name")
assert disttrain.metrics.Accuracy and all(hasattr(disttrain, name) for name in disttrain.__all__)
"""


def test_the_help_imports_no_torch_and_the_api_comes_on_first_use():
    assert "doctor" in run([sys.executable, "-c", HELP]).output


WITHOUT_EXTRAS = """
import runpy, sys

# None makes a package look absent.
sys.modules.update(dict.fromkeys(["deepspeed", "transformers", "peft", "sklearn", "ignite", "torchmetrics", "rich"]))
import disttrain.cli.doctor, disttrain.cli.export, disttrain.cli.report, disttrain.cli.verify

assert disttrain.cli.main(["init"]) == 0
runpy.run_path("train.py")["main"](["--epochs", "1"])
"""


def test_the_starter_and_the_commands_need_no_extra(tmp_path):
    assert "validation accuracy" in run([sys.executable, "-c", WITHOUT_EXTRAS], cwd=tmp_path).output


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.matrix)])
def test_a_clean_install_trains_with_and_without_deepspeed(tmp_path, source):
    """The git URL gives the last commit; the wheel is built, by way of an sdist, from the files as they are."""
    venv.create(tmp_path / "venv")
    scripts, work = tmp_path / "venv" / "bin", tmp_path / "work"
    work.mkdir()
    env = environment(PATH=os.pathsep.join([str(scripts), os.defpath]))
    del env["PYTHONPATH"]
    # Compile only what is imported, and that only once.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    url = f"git+{ROOT.as_uri()}".replace("://", "://localhost")  # Older pips refuse a URL without a host.
    if source == "wheel":
        run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], cwd=tmp_path, timeout=900)
        (wheel,) = (tmp_path / "dist").glob("*.whl")
        url = wheel.as_uri()

    def install(extra):
        pip = [sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--no-compile"]
        run([*pip, "--constraint", ROOT / "constraints.txt", f"disttrain{extra} @ {url}"], cwd=work, timeout=1800)

    def train(config, check=True):
        launch = [scripts / "accelerate", "launch", "--config_file", f"configs/{config}.yaml"]
        launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
        return run([*launch, "train.py", "--epochs", 2, "--out", config], env, work, 600, check)

    def accuracy(finished):
        return float(finished.output.split("validation accuracy ")[1].split()[0])

    install("")
    run([scripts / "disttrain", "init"], env, work)
    assert configs_in(work).keys() == SHIPPED.keys()
    assert accuracy(train("fsdp")) > 0.85
    if source == "wheel":
        refused = train("deepspeed_zero2", check=False)
        assert refused.returncode and "DeepSpeed" in refused.output and "install" in refused.output.lower()
        command = [scripts / "disttrain", "verify", "--config_file", "configs/fsdp.yaml", "train.py"]
        assert "AGREE" in run(command, env, work, 600).output
        assert "No findings." in run([scripts / "disttrain", "report", "fsdp", "--html"], env, work).output
        follow_the_tutorial(tmp_path, env)
    install("[deepspeed]")
    finished = train("deepspeed_zero2")
    assert "ZeRO-2, 2 ranks" in finished.output and accuracy(finished) > 0.85
    shutil.rmtree(tmp_path / "venv")
