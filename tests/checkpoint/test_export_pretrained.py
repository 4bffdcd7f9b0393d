"""Folders that from_pretrained and peft read."""

import contextlib
import copy
import io
import json
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from disttrain import CheckpointError, ConfigurationError, create_supervised_trainer
from disttrain.checkpoint import export, export_pretrained, export_weights
from disttrain.cli import main
from disttrain.handlers import Checkpoint, EMAHandler
from disttrain.runtime import comm
from tests.architectures import ARCHITECTURES
from tests.layouts import BF16, CPU, DDP, EVERY, FSDP, FSDP1, ONE_SIM, SIM, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, sgd, weights_of

MATRIX = [CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3]


def trained(model, name, folder=None, **saving):
    trainer = create_supervised_trainer(model, sgd(model, 0.01))
    if folder:
        Checkpoint(folder, **saving).attach(trainer)
    trainer.run(ARCHITECTURES[name].loader(count=6))
    return trainer


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@on_ranks([*EVERY, *BF16, ONE_SIM, *SIM])
def test_from_pretrained_reads_several_files_in_the_type_asked_for(ranks):
    from transformers import AutoModelForCausalLM

    trainer = trained(ARCHITECTURES["qwen3"].build(), "qwen3", ranks.tmp / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "CHUNK", 250)
        export_pretrained(trainer, ranks.tmp / "live", dtype=torch.bfloat16, max_file_bytes=3000)
    export_pretrained(ranks.tmp / "run", ranks.tmp / "stored", dtype="bf16", max_file_bytes=3000)
    assert files_in(ranks.tmp / "live") == files_in(ranks.tmp / "stored")
    assert len(list((ranks.tmp / "live").glob("model-*.safetensors"))) > 2
    loaded, report = AutoModelForCausalLM.from_pretrained(ranks.tmp / "live", output_loading_info=True)
    assert not any(report.values()) and loaded.config.architectures == ["Qwen3ForCausalLM"]
    expected = {name: tensor.bfloat16() for name, tensor in weights_of(trainer).items()}
    torch.testing.assert_close(dict(loaded.named_parameters()), expected, rtol=0, atol=0)


def check_against_save_pretrained(model, folder, rank=0):
    plain = copy.deepcopy(model)
    export_pretrained(create_supervised_trainer(model, sgd(model)), folder / "ours")
    if rank == 0:
        plain.save_pretrained(folder / "theirs")
        ours, theirs = (load_file(folder / name / "model.safetensors") for name in ("ours", "theirs"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        ours, theirs = (files_in(folder / name) for name in ("ours", "theirs"))
        assert ours.keys() == theirs.keys()
        assert json.loads(ours["config.json"]) == json.loads(theirs["config.json"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_gives_the_files_of_save_pretrained(tmp_path, name):
    check_against_save_pretrained(ARCHITECTURES[name].build(), tmp_path)


@on_ranks(MATRIX, name=["mixtral", "vit"])
def test_tensors_that_transformers_splits_or_renames(ranks, name):
    check_against_save_pretrained(ARCHITECTURES[name].build(), ranks.tmp, ranks.rank)


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_lin"], task_type="SEQ_CLS", **settings))


@on_ranks(MATRIX)
def test_peft_reads_an_adapter_with_its_head(ranks):
    from peft import PeftModel

    architecture = ARCHITECTURES["distilbert"]
    trainer = trained(with_lora(architecture.build()), "distilbert", ranks.tmp / "run", only_trainable=True)
    export_pretrained(trainer, ranks.tmp / "live")
    export_pretrained(ranks.tmp / "run", ranks.tmp / "stored")
    expected = weights_of(trainer)
    for folder in ("live", "stored"):
        assert files_in(ranks.tmp / folder).keys() == {"adapter_config.json", "adapter_model.safetensors"}
        loaded = PeftModel.from_pretrained(architecture.build(), ranks.tmp / folder)
        torch.testing.assert_close(dict(loaded.named_parameters()), expected, rtol=0, atol=0)
    assert all(tensor.any() for name, tensor in expected.items() if "lora_B" in name)


def test_the_command_writes_a_folder_of_the_average_over_an_older_export(tmp_path):
    model = ARCHITECTURES["gpt2"].build()
    trainer = create_supervised_trainer(model, sgd(model, 0.01))
    average = EMAHandler(model, momentum=0.5).attach(trainer)
    Checkpoint(tmp_path / "run").attach(trainer)
    trainer.run(ARCHITECTURES["gpt2"].loader(count=6))
    export_pretrained(trainer, tmp_path / "out", max_file_bytes=2000)
    (tmp_path / "out" / "tokenizer.json").write_text("{}")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--ema", "--dtype", "float16"]) == 0
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert files_in(tmp_path / "out").keys() == names
    with average.applied():
        expected = {name: tensor.half() for name, tensor in weights_of(trainer).items()}
    torch.testing.assert_close(dict(type(model).from_pretrained(tmp_path / "out").named_parameters()), expected)


@on_ranks([CPU, FSDP])
def test_a_failed_export_raises_on_all_ranks_and_keeps_the_earlier_one(ranks):
    model = ARCHITECTURES["gpt2"].build()
    trainer = create_supervised_trainer(model, sgd(model))
    export_pretrained(trainer, ranks.tmp / "out")
    before = files_in(ranks.tmp / "out")
    ranks.barrier()
    trainer.weights.apply_(lambda values: values.fill_(1e5), "transformer.ln_f.bias")
    with pytest.raises(CheckpointError, match=r"ln_f\.bias has values that are too large for torch\.float16"):
        export_pretrained(trainer, ranks.tmp / "out", dtype=torch.float16)
    ranks.barrier()
    assert files_in(ranks.tmp / "out") == before


@on_ranks([DDP, FSDP])
def test_a_rank_that_exports_alone_says_why_it_waits(ranks):
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model))
    with mock.patch.object(comm, "PATIENCE_SECONDS", 0.2), contextlib.redirect_stderr(io.StringIO()) as said:
        ranks.barrier()
        time.sleep(2 * ranks.rank)
        export_weights(trainer, ranks.tmp / "model.safetensors")
    assert ranks.rank or "rank 0 has waited 0.2 s for the other ranks in export_weights" in said.getvalue()


def test_what_a_folder_cannot_hold_is_refused(tmp_path):
    import peft

    def refused(model, message, error=CheckpointError, **options):
        with pytest.raises(error, match=message):
            export_pretrained(create_supervised_trainer(model, sgd(model)), tmp_path, **options)

    refused(Net(), "no config of Transformers or peft")
    refused(Net(), "dtype must be one of", ConfigurationError, dtype=torch.int8)
    model = with_lora(ARCHITECTURES["distilbert"].build())
    model.distilbert.embeddings.LayerNorm.requires_grad_(True)
    refused(model, r"would not hold .*LayerNorm\.weight")
    model, key = ARCHITECTURES["gpt2"].build(), "transformer.h.0.attn.c_proj.weight"
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({key: state[key].T}))
    refused(model, f"computes {key} as it is saved")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    refused(peft.get_peft_model(ARCHITECTURES["gpt2"].build(), prompt), "a learnt prompt")
    (tmp_path / "adapter_config.json").write_text("{}")
    refused(ARCHITECTURES["gpt2"].build(), "holds an adapter")


def test_a_single_file_in_another_type(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    export_weights(create_supervised_trainer(model, sgd(model)), tmp_path / "a.safetensors", dtype=torch.bfloat16)
    torch.testing.assert_close(
        load_file(tmp_path / "a.safetensors"), dict(model.bfloat16().state_dict()), rtol=0, atol=0
    )
