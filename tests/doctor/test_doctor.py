"""`disttrain doctor` passes sound layouts, and names the cause and the fix for broken ones."""

import json
import os
import socket
import sys
import time

import psutil
import pytest
import torch
import yaml

from disttrain import create_accelerator
from disttrain.backends import FileSettings
from disttrain.cli import main
from disttrain.doctor import machine
from disttrain.doctor.config import check_config, check_keys
from disttrain.doctor.findings import Diagnosis
from disttrain.doctor.launch import conclude, run_as_a_rank
from disttrain.doctor.problem import Problem
from disttrain.doctor.trial import Asked, Trial, TrialProgress
from tests.forking import Forked
from tests.launching import ROOT, Job, environment, free_port, launch_command
from tests.layouts import CPU, FSDP, FSDP1, HSDP, OFFLOAD2, ZERO3, Layout
from tests.ranks import on_ranks

CONFIGS = ROOT / "configs"
STEPS = ["layout", "update", "save", "resume"]
KINDS = {"cpu": "NO", "ddp": "MULTI_GPU", "fsdp": "FSDP", "fsdp1": "FSDP", "hsdp": "FSDP"}


def shipped(name, **changes):
    return yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()) | changes


# The trial, on real ranks


@on_ranks([CPU, FSDP])
def test_a_sound_layout_passes(ranks):
    examine_a_sound_layout(ranks)


@pytest.mark.slow
@on_ranks([FSDP1, HSDP, ZERO3, OFFLOAD2, Layout("ddp", 2, "fp16"), Layout("deepspeed_zero2", 2, "fp16")])
def test_the_other_backends_pass(ranks):
    examine_a_sound_layout(ranks)


def examine_a_sound_layout(ranks):
    layout, deterministic = ranks.layout, torch.are_deterministic_algorithms_enabled()
    try:
        findings = Trial(ranks.tmp, Asked(KINDS.get(layout.config, "DEEPSPEED"), layout.ranks, layout.gpu)).run()
    finally:
        torch.use_deterministic_algorithms(deterministic, warn_only=True)  # The next cases share this process.
    assert [(found.status, found.topic) for found in findings] == [("ok", step) for step in STEPS], findings
    assert ("100%" not in findings[0].text) == (layout.is_sharded and layout.ranks > 1)
    assert "0 clipped" not in findings[1].text
    assert ranks.rank or not list(ranks.tmp.iterdir())


def break_and_examine(fault, folder):
    fault()
    sys.exit(run_as_a_rank(folder, 60))


def weigh_batches_alike():
    from disttrain.losses.counting import TargetCounter

    TargetCounter.__call__ = lambda self, y, samples: 1


def double_the_gradients():
    from disttrain.backends import DistributedModel

    backward = DistributedModel.backward
    DistributedModel.backward = lambda self, loss, weight: backward(self, loss, 2 * weight)


def never_clip():
    type(create_accelerator()).clip_grad_norm_ = lambda self, weights, *_: torch.nn.utils.get_total_norm(
        [weight.grad for weight in weights]
    )


def lose_the_momentum():
    from disttrain.handlers.checkpoint_manager import CheckpointManager

    load = CheckpointManager._load
    CheckpointManager._load = lambda self, path: (load(self, path), self.trainer.optimizer.state.clear())[0]


def never_resume():
    from disttrain.handlers.checkpoint_manager import CheckpointManager

    CheckpointManager._resume_if_behind = lambda self: None


def fill_the_disk():
    import resource
    import signal

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        (weigh_batches_alike, "update"),
        (double_the_gradients, "update"),
        (never_clip, "update"),
        (fill_the_disk, "save"),
        (lose_the_momentum, "resume"),
        (never_resume, "resume"),
    ],
)
def test_a_fault_fails_its_step(tmp_path, fault, step):
    job = Forked(break_and_examine, fault, tmp_path)
    assert job.wait() == [1] and job.output.endswith(f"FAILED: {step}.\n"), job.output
    assert not list(tmp_path.iterdir())


def test_the_trial_computes_in_full_float32(tmp_path):
    output = Forked(examine_and_show_precision, tmp_path).succeed()
    assert "PASSED" in output and output.endswith("highest\n")


def examine_and_show_precision(folder):
    torch.set_float32_matmul_precision("medium")
    run_as_a_rank(folder, 60)
    print(torch.get_float32_matmul_precision(), flush=True)


def examine_against(asked, folder):
    print(*Trial(folder, asked).run(), sep="\n", flush=True)


@pytest.mark.parametrize("asked", [Asked("FSDP", 1, False), Asked("NO", 2, False), Asked("NO", 1, True)], ids=str)
def test_a_fallback_is_a_failure(tmp_path, asked):
    output = Forked(examine_against, asked, tmp_path).succeed()
    assert "FAIL  layout    The config asks for" in output and "but this ran: single process, 1 rank, cpu" in output


def stall_on_rank_1(folder):
    if os.environ["RANK"] == "1":
        Trial._update = lambda self: time.sleep(600)
    create_accelerator()
    run_as_a_rank(folder, 8)


@pytest.mark.slow
def test_a_hang_under_the_users_launcher_ends_each_rank(tmp_path):
    job = Forked(stall_on_rank_1, tmp_path, config="ddp", ranks=2)
    assert job.wait() == [1, 1] and "FAIL  update    No end after 8 s." in job.output, job.output


@pytest.mark.parametrize(
    ("ranks", "settings", "sizes"),
    [
        (2, FileSettings(), (3, 2)),
        (2, FileSettings(accumulation_steps=5, batch_size=1), (1, 5)),
        (4, FileSettings(global_batch_size=64), (8, 2)),
        (4, FileSettings(global_batch_size=12), (3, 1)),
        (2, FileSettings(global_batch_size=24, batch_size=4), (4, 3)),
        (2, FileSettings(global_batch_size=24, accumulation_steps=4), (3, 4)),
    ],
)
def test_the_trial_takes_the_configs_batch_sizes(ranks, settings, sizes):
    problem = Problem(ranks, settings)
    assert (problem.batch_size, problem.accumulation) == sizes
    assert torch.isfinite(problem.reference().weights).all()


# Before any launch


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, on a config as a dict or as text. Returns the status and the output."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "gpu_count", lambda: 0)

    def run(config=None, *options):
        if config is not None:
            (path := tmp_path / "config.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
            options = ("--config_file", path, *options)
        status = main(["doctor", *map(str, options)])
        assert not list(work.iterdir())
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, ["--config_file", "absent.yaml"], "Cannot read the config absent.yaml"),
        ("a: [", [], "Cannot read the config"),
        ('{"zero_optimization": {}}', [], "no Accelerate config"),
        ("distributed_type: FSDP", [], "num_processes is None"),
        ("distributed_type: FSDP\nnum_proceses: 2", [], "Write num_processes,"),
        ("distributed_type: FSDP\nnum_processes: 2\nmixed_precision: no", [], 'Write mixed_precision: "no"'),
        (shipped("ddp", num_gpus=2), [], "refuses the key num_gpus"),
        (shipped("fsdp", fsdp_config={"fsdp_verison": 2}), [], "Write fsdp_version,"),
        (shipped("fsdp", fsdp_config={"offload_param": True}), [], "Write fsdp_offload_params,"),
        (shipped("hsdp", parallelism_config={"dp_shard_size": 2}), [], "Write parallelism_config_dp_shard_size,"),
        (shipped("deepspeed_zero2", deepspeed_config={"gradient_cliping": 0.1}), [], "Write gradient_clipping,"),
        (shipped("ddp", num_processes="two"), [], "num_processes is 'two'"),
        (shipped("ddp", main_process_port=70000), [], "main_process_port is 70000"),
        (shipped("multi_node", machine_rank=1), [], "-m disttrain doctor"),
        (shipped("deepspeed_zero2", deepspeed_config={"deepspeed_config_file": "absent.json"}), [], "absent.json"),
        (shipped("deepspeed_zero2", deepspeed_config={"deepspeed_config_file": __file__}), [], "not valid JSON"),
        (None, ["--folder", f"{__file__}/runs"], "Cannot write to"),
    ],
)
def test_what_cannot_work_fails_with_a_fix_and_without_a_launch(doctor, monkeypatch, config, options, message):
    monkeypatch.setattr("disttrain.doctor.launch.launch_module", None)
    status, output = doctor(config, *options)
    assert status == 1 and message in output and "Fix: " in output and f"torch {torch.__version__}" in output


def test_keys_that_the_launcher_reads_pass_and_others_are_a_note():
    assert not [found for path in CONFIGS.glob("*.yaml") for found in check_keys(shipped(path.stem))]
    assert not list(check_keys(shipped("fsdp", fp16=False, fsdp_config={"version": 2, "fsdp_ignored_modules": "a"})))
    (note,) = check_keys(shipped("fsdp", fsdp_config={"owner": "me"}))
    assert note.status == "note" and "ignores owner in fsdp_config" in note.text


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch sees a GPU here")
def test_gpus_that_are_named_and_missing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert machine.devices().status == "FAIL" and "CUDA_VISIBLE_DEVICES is '0'" in machine.devices().text


@pytest.mark.parametrize("options", [["--timeout", 0], ["--num_processes", 0], ["--folder", "s3://bucket"]])
def test_a_wrong_argument(doctor, options):
    status, output = doctor(None, *options)
    assert status == 2 and f"{options[0]} must be" in output


def test_under_a_launcher_the_layout_is_the_launchers(doctor, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    status, output = doctor(shipped("ddp"))
    assert status == 2 and "Give --config_file to it" in output


def test_deepspeed_is_missing(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    status, output = doctor(shipped("deepspeed_zero2"))
    assert status == 1 and "lacks deepspeed" in output and 'pip install ".[deepspeed]"' in output


@pytest.mark.parametrize(
    ("config", "gpus", "statuses"),
    [
        (shipped("ddp"), 1, ["FAIL"]),
        (shipped("ddp"), 2, []),
        (shipped("ddp"), 8, ["note"]),
        (shipped("ddp", gpu_ids="2,3"), 8, []),
        (shipped("hsdp", gpu_ids="2,3"), 8, ["FAIL"]),
        (shipped("cpu"), 8, []),
    ],
)
def test_the_ranks_against_the_gpus(config, gpus, statuses):
    assert [found.status for found in check_config(config, None, gpus)] == statuses


def test_a_port_in_use_stops_only_several_machines():
    def objections(name):
        return [(found.status, found.topic) for found in check_config(shipped(name, main_process_port=port), 2, 0)]

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert (objections("ddp"), objections("multi_node")) == ([("note", "port")], [("FAIL", "port")])
    assert objections("ddp") == objections("multi_node") == []


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch sees a GPU here")
def test_a_gpu_that_torch_cannot_see(tmp_path, monkeypatch, capsys):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 550.54\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (machine.devices().status, machine.devices(cpu_is_meant=True).status) == ("FAIL", "note")
    assert main(["init", str(tmp_path)]) == 0 and "but torch sees none" in capsys.readouterr().out
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "hides the GPUs" in machine.devices().text


# What the ranks left behind

LAYOUT = Diagnosis("ok", "layout", "DDP")


def test_the_first_rank_to_fail_is_shown():
    follower = TrialProgress(None, [LAYOUT, Diagnosis("FAIL", "update", "Connection closed")], True, 2.0)
    cause = TrialProgress(None, [LAYOUT, Diagnosis("FAIL", "update", "the cause")], True, 1.0)
    assert conclude([follower, cause], 1, "", 9) == [LAYOUT, Diagnosis("FAIL", "update", "Rank 1: the cause")]


@pytest.mark.parametrize(
    ("steps", "status", "output", "expected"),
    [
        (
            ["save", "update"],
            None,
            "",
            ["FAIL  update", "after 9 s (rank 0: save; rank 1: update)", "NCCL_P2P_DISABLE"],
        ),
        (["save", "save"], 1, "Signal 9 (SIGKILL) received", ["FAIL  save", "lack of memory"]),
        ([None, None], 1, "Signal 6 (SIGABRT) received", ["FAIL  exit", "SIGABRT"]),
    ],
)
def test_ranks_that_hang_or_die_are_no_pass(steps, status, output, expected):
    ranks = [TrialProgress(step, [LAYOUT], False, -rank) for rank, step in enumerate(steps)]
    first, last = conclude(ranks, status, output, 9)
    assert first == LAYOUT and all(part in str(last) for part in expected), last


# Real launches


def assert_passes(result, layout):
    status, output = result
    assert status == 0 and f"ok    layout    {layout}" in output and "bit for bit\nPASSED" in output, output


@pytest.mark.slow
def test_without_a_config(doctor):
    assert_passes(doctor(), "DDP, 2 ranks, cpu over gloo, fp32")


def test_a_time_limit_ends_the_launch(doctor):
    before = set(psutil.Process().children(recursive=True))
    status, output = doctor(None, "--timeout", 0.2)
    assert status == 1 and "FAIL  start     No end after 0.2 s" in output and "raise --timeout" in output
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_a_config_for_the_users_own_model(doctor):
    config = shipped("fsdp", mixed_precision="bf16", num_processes=1)
    config["fsdp_config"] |= {"fsdp_transformer_layer_cls_to_wrap": "LlamaDecoderLayer"}
    config["fsdp_config"] |= {"fsdp_activation_checkpointing": True}
    assert_passes(doctor(config, "--folder", "runs/not/made/yet"), "FSDP2, 1 rank, cpu over gloo, bf16")


@pytest.mark.slow
def test_a_deepspeed_file_with_its_own_sizes_and_a_small_limit(doctor, tmp_path):
    zero = {"zero_optimization": {"stage": 0}, "gradient_clipping": 1e-4, "train_batch_size": 96}
    (path := tmp_path / "zero.json").write_text(json.dumps(zero | {"train_micro_batch_size_per_gpu": 16}))
    result = doctor(shipped("deepspeed_zero2", deepspeed_config={"deepspeed_config_file": str(path)}))
    assert_passes(result, "DeepSpeed ZeRO-1, 2 ranks")
    assert "4 clipped" in result[1] and result[1].count("note  layout    ZeRO stage 0 runs as stage 1") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "variables", "expected"),
    [
        (shipped("ddp", mixed_precision="fp17"), {}, ["FAIL  start", "fp17", "Fix: Correct that setting"]),
        (shipped("ddp", distributed_type="MULTI_CPU"), {}, ["FAIL  start", "MULTI_CPU needs MPI"]),
        (shipped("ddp", num_processes=1), {"GLOO_SOCKET_IFNAME": "absent0"}, ["FAIL  start", "or unset it"]),
        (shipped("ddp", num_processes=1), {"ACCELERATE_USE_FSDP": "true"}, ["FAIL  layout", "but this ran: FSDP1"]),
        (shipped("hsdp", num_processes=1), {}, ["FAIL  start", "2 replicas x 2 shards", "use configs/fsdp.yaml"]),
    ],
    ids=["unknown value", "one process", "interface", "another backend", "mesh"],
)
def test_a_launch_that_goes_wrong(doctor, monkeypatch, config, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, output = doctor(config)
    assert status == 1 and all(part in output for part in expected), output


@pytest.mark.slow
def test_two_launchers_as_two_machines(tmp_path):
    flags = ["--num_machines", 2, "--main_process_port", free_port(), "--machine_rank"]
    script = ["-m", "disttrain", "doctor", "--folder", tmp_path]
    jobs = [Job(launch_command("multi_node", *script, ranks=2, flags=[*flags, rank])) for rank in range(2)]
    for finished in [job.wait(300) for job in jobs]:
        assert_passes((finished.returncode, finished.output), "FSDP2, 2 ranks on 2 machines")
    assert not list(tmp_path.iterdir())


def look_from_another_machine(folder):
    if os.environ["RANK"] == "1":
        type(folder).is_dir = lambda self: False
    sys.modules[Trial.__module__]._APPEAR_SECONDS = 0.1
    sys.exit(run_as_a_rank(folder, 60))


def test_a_folder_that_the_ranks_do_not_share(tmp_path):
    job = Forked(look_from_another_machine, tmp_path, config="ddp", ranks=2)
    assert job.wait() == [1, 1] and "(rank 0: sees it; rank 1: does not)" in job.output, job.output
