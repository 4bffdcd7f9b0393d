"""Reading run folders, whole or not, and writing the report's three forms."""

import html.parser
import json
import math
import os
import re
import shutil
import sys

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from disttrain.cli import main
from disttrain.report.charts import NONFINITE, ZERO, HeatScale, line_chart
from disttrain.report.event_files import read_folder
from tests.launching import run
from tests.reporting import findings_of, mlp, report_json, report_text, train

HOSTILE = '<script>alert(1)<\\script><img src=x onerror="y">&amp;\'\x1b[2J层'


def write(folder, scalars, **options):
    with SummaryWriter(folder, **options) as writer:
        for tag, series in scalars.items():
            for step, value in series.items():
                writer.add_scalar(tag, value, step)


def steady(value, steps=range(1, 11)):
    return dict.fromkeys(steps, value)


def failure(capsys, *arguments):
    assert main(["report", *map(str, arguments)]) == 2
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("finished"), mlp()
    train(folder, model, torch.optim.Adam(model.parameters(), lr=0.003), 30)
    return folder


def test_the_reader_agrees_with_tensorboards(finished):
    theirs = EventAccumulator(str(finished), {"scalars": 0}).Reload()
    expected = {tag: {event.step: event.value for event in theirs.Scalars(tag)} for tag in theirs.Tags()["scalars"]}
    assert len(expected) > 20
    assert read_folder(finished).scalars == expected


def test_scalars_stored_as_tensors_are_read(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("train/loss", 0.1, 3, new_style=True, double_precision=True)
        writer.add_text("remark", "no scalar", 3)
    assert read_folder(tmp_path).scalars == {"train/loss": {3: 0.1}}


def test_a_resume_voids_what_was_logged_from_its_step_on(tmp_path):
    write(tmp_path, {"train/loss": steady(1.0, range(1, 16)), "other": {10: 1.0, 14: 1.0}})
    write(tmp_path, {"train/loss": {12: 2.0}}, purge_step=11)
    log = read_folder(tmp_path)
    assert log.scalars == {"train/loss": steady(1.0) | {12: 2.0}, "other": {10: 1.0}}
    assert not log.notes


def test_a_second_run_in_the_folder_replaces_the_first(tmp_path):
    write(tmp_path, {"train/loss": steady(1.0), "grads_norm/old/weight": steady(0.0)})
    write(tmp_path, {"train/loss": steady(2.0, range(1, 5)), "grads_norm/new/weight": steady(1.0, range(1, 5))})
    report = report_json(tmp_path)
    assert ([row["name"] for row in report["layers"]], report["last_update"]) == (["new"], 4)
    assert "repeats updates from 1" in report["notes"][0]


def test_a_file_cut_anywhere_gives_a_partial_report_or_a_message(finished, tmp_path, capsys):
    (source,) = finished.glob("*tfevents*")
    data, reached = source.read_bytes(), []
    for size in [0, 5, 12, 50, *range(101, len(data), len(data) // 25), len(data) - 1]:
        (tmp_path / source.name).write_bytes(data[:size])
        status = main(["report", str(tmp_path), "--json", "--html"])
        printed = capsys.readouterr()
        if status:
            assert not reached and "holds no logged update yet" in printed.err
            continue
        report = json.loads(printed.out)
        assert report["findings"] == []
        reached.append(report["last_update"])
    assert reached == sorted(reached) and reached[0] < 10 and reached[-1] == 30
    assert "cut off" in report["notes"][0]


def test_damage_is_reported_and_never_read_as_a_value(tmp_path):
    write(tmp_path, {"train/loss": {1: 1.0, 2: 2.5, 3: 3.0}})
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\x20\x40", b"\x00\x00\x20\x41"))
    report = report_json(tmp_path)
    assert (report["last_update"], report["last_loss"]) == (1, 1.0) and "damaged" in report["notes"][0]


def test_folders_without_a_run_get_a_message(tmp_path, capsys):
    assert "is no folder" in failure(capsys, tmp_path / "missing")
    assert "no TensorBoard event file" in failure(capsys, tmp_path)
    write(tmp_path / "a", {})
    assert "logger.watch(trainer)" in failure(capsys, tmp_path / "a")
    assert f"Pass one of them: {tmp_path / 'a'}" in failure(capsys, tmp_path)


@pytest.mark.parametrize(
    ("scalars", "note"),
    [
        ({"train/loss": steady(1.0)}, "No per-layer gradient"),
        ({"grads_norm/fc/weight": {1: 0.0}}, "logged 1 time,"),
        ({"grads_norm/fc/weight": steady(math.nan), "train/loss": steady(math.nan)}, "logged 0 times"),
        ({"grads_norm/fc/weight": steady(1.0)}, "No update ratios"),
    ],
)
def test_what_could_not_be_checked_is_said(tmp_path, scalars, note):
    write(tmp_path, scalars)
    report = report_json(tmp_path, "--html")
    assert report["findings"] == [] and note in report["notes"][0]
    assert note in report_text(tmp_path) and note in (tmp_path / "report.html").read_text()


def test_broken_incident_records_do_not_hide_good_ones(tmp_path):
    (tmp_path / "incidents").mkdir()
    for number, text in enumerate(['{"iteration": 4, "message": "Update 4: bad."}', '{"itera', "[]", "{}"]):
        (tmp_path / "incidents" / f"update-{number}.json").write_text(text)
    report = report_json(tmp_path, "--html")
    assert [finding["message"] for finding in report["findings"]] == ["Update 4: bad."]
    assert sum("cannot be read" in note for note in report["notes"]) == 3


def test_tag_prefixes(tmp_path, capsys):
    write(tmp_path, {"gan/g/grads_norm/fc/weight": steady(0.0), "gan/g/train/loss": steady(2.0)})
    assert findings_of(tmp_path) == {"absent": ["fc"]} and report_json(tmp_path)["last_loss"] == 2
    write(tmp_path, {"gan/d/grads_norm/conv/weight": steady(1.0)})
    report = report_json(tmp_path)
    assert [row["name"] for row in report["layers"]] == ["conv"] and "'gan/g'" in report["notes"][0]
    assert [row["name"] for row in report_json(tmp_path, "--tag", "gan/g")["layers"]] == ["fc"]
    assert "The run has: 'gan/d', 'gan/g'" in failure(capsys, tmp_path, "--tag", "x")


def test_a_layer_is_its_weight_and_bias_as_one_vector(tmp_path):
    values = {"grads_norm": (3, 4), "weights_norm": (6, 8), "update_ratio": (0.01, 0)}
    scalars = {f"{k}/fc/{part}": steady(v[n]) for k, v in values.items() for n, part in enumerate(["weight", "bias"])}
    write(tmp_path, scalars | {"weights_norm/base/weight": steady(1.0)})
    assert re.search(r"^fc +5.00e\+00 +5.00e\+00 +5.00e\+00 +1.00e\+01 +6.00e-03$", report_text(tmp_path), re.M)
    assert report_json(tmp_path)["frozen_layers"] == ["base"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    model, folder = mlp(), tmp_path / "<u>run"
    model[0].add_module(HOSTILE, nn.Linear(2, 2))

    def loss_fn(y_pred, y):
        return dict.fromkeys(["loss", HOSTILE], nn.functional.cross_entropy(y_pred, y))

    train(folder, model, torch.optim.Adam(model.parameters()), 20, loss_fn=loss_fn)
    write(folder, {f"validation/{HOSTILE}": {20: 1.0}})
    (folder / "incidents").mkdir()
    (folder / "incidents" / "update-21.json").write_text(json.dumps({"iteration": 21, "message": HOSTILE}))

    text = report_text(folder, "--html", tmp_path / "new" / "page.html")
    shown, page = HOSTILE.replace("\x1b", "\\x1b"), Page(tmp_path / "new" / "page.html")
    assert "\x1b" not in text and f"0.{shown}" in text
    assert {shown, f"0.{shown}", f"validation/{shown}"} <= set(page.texts)
    assert not page.tags & {"script", "img", "link", "u"} and not page.attributes & {"src", "href", "onerror"}
    assert not re.search(r"url\(|@import|https?:", (tmp_path / "new" / "page.html").read_text(encoding="utf-8"))
    assert findings_of(folder)["absent"] == [f"0.{HOSTILE}"]


@pytest.mark.parametrize(
    "values", [[0, 0], [1e-3, 1e-3], [-2, -2], [-1, 5], [1e-30, 1e30], [0, 3e38], [math.nan], [1, math.inf], [7]]
)
def test_curves_stay_inside_their_frame(values):
    chart = line_chart("t", {"a": dict(enumerate(values, 1))}, len(values), [])
    path = re.search(r'class="line c0" d="M(.*?)h0"', chart)
    points = [tuple(map(float, point.split())) for point in path[1].split("L")] if path else []
    assert len(points) == sum(map(math.isfinite, values))
    assert all(0 <= x <= 360 and 0 <= y <= 170 for x, y in points)
    assert ('class="mark"' in chart) == (len(points) < len(values))


def test_one_bad_update_in_a_long_run_stays_visible():
    series = steady(1.0, range(1, 50_001))
    assert NONFINITE in HeatScale([series]).row(series | {31_234: math.nan})
    chart = line_chart("t", {"a": series | {31_234: 4.0}}, 50_000, [])
    assert len(chart) < 20_000 and len(set(re.findall(r"L[\d.]+ ([\d.]+)", chart))) == 2


def test_the_module_runs_as_a_command(finished):
    output = run([sys.executable, "-m", "disttrain", "report", finished]).output
    assert "update ratio" in output and "No findings." in output


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_draws_the_heat_map_in_order(tmp_path):
    write(tmp_path, {"grads_norm/fc/weight": steady(0.0) | steady(math.nan, range(11, 31))})
    report_text(tmp_path, "--html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,600"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    files = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    run(["chromium", *flags.split(), *files, (tmp_path / "report.html").as_uri()])
    picture = Image.open(tmp_path / "page.png").convert("RGB")
    lines = [["#" + bytes(picture.getpixel((x, y))).hex() for x in range(1200)] for y in range(0, picture.height, 6)]
    row = max(lines, key=lambda line: line.count(NONFINITE))
    assert row.index(ZERO) < row.index(NONFINITE)
    assert row.count(NONFINITE) / row.count(ZERO) == pytest.approx(2, rel=0.1)
