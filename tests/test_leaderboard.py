import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from conftest import PROFILE_PATH, ROOT
from hypothesis import given
from hypothesis import strategies as st

from cfbcnn_timm import UserError
from cfbcnn_timm.harness import leaderboard, runner
from cfbcnn_timm.harness.bootstrap import bootstrap_accuracy, bootstrap_paired_difference, encode_outcomes
from cfbcnn_timm.harness.control_sections import build_control_sections
from cfbcnn_timm.harness.plots import find_pareto_front
from cfbcnn_timm.harness.profiles import Profile
from cfbcnn_timm.harness.records import Outcomes, Record
from cfbcnn_timm.harness.result_sections import build_result_sections, build_table_one_sections

RECORD_PATH = Path(__file__).parent / "fixtures" / "v1" / "record.json"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
# Opens a page in a frame as wide as a phone, uses each kind of control, and outputs the page's state as JSON.
INSPECTOR_HTML = """<pre></pre><script>
function inspectPage(frame) {
  const page = frame.contentDocument, findVisible = query => [...page.querySelectorAll(query)].filter(
    element => element.checkVisibility());
  const setValue = (control, values) => {
    Object.assign(control, values);
    for (const type of ["input", "change"]) control.dispatchEvent(new Event(type));
  };
  const header = findVisible("th").find(header => header.textContent == "TITLE");
  const readColumn = () => findVisible(".task tbody tr").map(row => row.cells[header.cellIndex].textContent);
  const sortColumn = () => (header.querySelector("button").click(), readColumn());
  const state = {
    descending: sortColumn(), ascending: sortColumn(), text: page.body.innerText,
    width: page.documentElement.scrollWidth,
    plots: findVisible(".plot svg").map(svg => svg.getBoundingClientRect()),
    resource_count: page.querySelectorAll("[src], link, img").length,
  };
  setValue(findVisible("input")[0], {value: "QUICK _9"});
  state.filtered = readColumn();
  setValue(findVisible(".axis")[0], {selectedIndex: 1});
  state.second_axis = findVisible(".plot svg").map(svg => svg.ariaLabel);
  setValue(page.querySelector("#task"), {selectedIndex: 1});
  state.second_task = findVisible(".task").map(section => section.innerText);
  document.querySelector("pre").textContent = JSON.stringify(state);
}
</script><iframe width="375" height="700" onload="inspectPage(this)" src="page.html"></iframe>"""


def create_record(accuracy=80, **changes):
    record = Record.read_file(RECORD_PATH)
    return record.model_copy(update={"test": record.test.model_copy(update={"fine_top1": accuracy}), **changes})


def inspect_page(page, title, tmp_path):
    inspector_html = INSPECTOR_HTML.replace("TITLE", title)
    (tmp_path / "page.html").write_text(page)
    (path := tmp_path / "inspector.html").write_text(f'<meta charset="utf-8">{inspector_html}')
    flags = [
        "--headless",
        "--no-first-run",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    flags += [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # required when running as root
    dom = subprocess.run([CHROMIUM, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=60)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom.stdout, re.S)[1]))


def test_committed_leaderboard_is_up_to_date():
    leaderboard.publish_leaderboard(ROOT / "leaderboards", check=True)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_page_fits_phone_and_its_controls_work(tmp_path):
    name = "<img src=x>" + "long" * 30
    records = [create_record(config=f"linear_{n}", dataset=name, train_seconds=n) for n in (9, 100, None, 20)]
    records += [create_record(dataset=name, train_seconds=50), create_record(dataset=name, split="paper")]
    page = leaderboard.render_files(records, [Profile.read_file(PROFILE_PATH)])["index.html"]
    state = inspect_page(page, "Training (s)", tmp_path)
    assert state["descending"] == ["100", "50", "20", "9", ""] and state["ascending"] == ["9", "20", "50", "100", ""]
    assert name in state["text"] and not state["resource_count"] and state["width"] <= 375
    assert state["filtered"] == ["9"] and state["second_axis"] == ["Accuracy against Inference (images/s)"]
    (task_text,) = state["second_task"]
    assert "random 70/30" in task_text and "random 70/30" not in state["text"]

    state = inspect_page((ROOT / "leaderboards" / "index.html").read_text(), "Fine top-1", tmp_path)
    (plot,) = state["plots"]
    assert not state["resource_count"] and state["width"] <= 375 and plot["width"] > 300 and plot["bottom"] < 600


def test_leaderboard_averages_only_over_seeds(tmp_path):
    newer = {**Record.read_file(RECORD_PATH).steps, "an_unused_option": []}
    for record in (
        create_record(70),
        create_record(74, seed=1, steps=newer),
        create_record(10, seed=2, data_digest="other"),
        create_record(20, seed=3, per_class=5),
        create_record(30, seed=4, steps={**newer, "views": 9}),
    ):
        record.model_copy(update={"dataset": "=shop|<b>"}).write_file(tmp_path)
    leaderboard.publish_leaderboard(tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert all(name in text for name in ("72.0 ± 2.8", "--seeds 0 1 ", " 10.0 ", " 20.0 ", " 30.0 ", r"=shop\|\<b\>"))
    assert set(pd.read_csv(tmp_path / "results.csv").dataset) == {"'=shop|<b>"}
    assert "=shop|<b>" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    next((tmp_path / "records").iterdir()).unlink()
    with pytest.raises(UserError, match="stale"):
        leaderboard.publish_leaderboard(tmp_path, check=True)


def test_accuracy_is_averaged_over_hardware_and_time_is_not():
    runs = [(70, "A", 10), (72, "B", 100), (77, "B", 200)]
    records = [create_record(x, seed=i, device=name, train_seconds=t) for i, (x, name, t) in enumerate(runs)]
    (section,) = build_result_sections([*records, create_record(config="linear_a", device="A", train_seconds=5)])
    row = section.tables[0].cells.set_index("Configuration").loc["cfbcnn_resnet50"]
    assert (row["Fine top-1"], row["Training (s)"], row["Hardware"][0]) == ("73.0 ± 3.6", "150", "B")
    assert sorted((plot.hardware[0], len(plot.markers)) for plot in section.plots) == [("A", 1), ("B", 1)]


def test_cited_results_are_marked_and_need_all_classes():
    model = Record.read_file(RECORD_PATH).model
    records = [create_record(90, dataset="cars-modified", model=model | {"num_classes": n}) for n in (30, 196)]
    complete, subset = (section.tables[0].cells for section in build_result_sections(records))
    assert len(subset) == 1 and list(complete["Fine top-1"][:5]) == ["95.4", "92.8", "91.4", "91.3", "90.0"]
    assert list(complete.columns.drop("Cited from")) == list(subset.columns)
    assert list(complete["Configuration"].str.endswith("(cited)")) == list(complete["Command"] == "")


def test_table_one_separates_splits_and_cited_results():
    excluded = [create_record(5, per_class=1), create_record(6, image_size=64)]
    (section,) = build_table_one_sections([create_record(80), create_record(97, split="paper"), *excluded])
    assert section.tables[0].cells.iloc[-1].to_dict() == {
        "Configuration": "cfbcnn_resnet50",
        "Official split, quick recipe": "80.0 (n=1)",
        "Random split, paper recipe": "",
        "Random split, quick recipe": "97.0 (n=1)",
        "The paper's random split (cited)": "85.33",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": {"images": 0}}, r"test\.images"),
        ({"outcomes": {"siblings": "rr", "others": "x"}}, ".*do not add up"),
        ({"format_version": 4}, "format_version"),
    ],
)
def test_publish_rejects_invalid_record(tmp_path, change, message):
    (tmp_path / "records").mkdir()
    (tmp_path / "records" / "b.json").write_text(json.dumps(json.loads(RECORD_PATH.read_text()) | change))
    with pytest.raises(UserError, match=rf"b\.json is not a valid record: {message}"):
        leaderboard.publish_leaderboard(tmp_path)


@pytest.mark.parametrize("name", leaderboard.GENERATED_FILE_PREFIXES)
def test_bench_does_not_overwrite_user_files(tmp_path, name):
    (tmp_path / name).write_text("user content")
    with pytest.raises(UserError, match="would be overwritten"):
        runner.bench(out=tmp_path)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, unique=True))
def test_pareto_front_contains_non_dominated_points(points):
    accuracy, cost = np.array(points).T
    expected = {i for i, (a, c) in enumerate(points) if ((accuracy >= a) & (cost <= c)).sum() == 1}
    assert set(find_pareto_front(accuracy, cost)) == expected


def test_encode_outcomes_matches_example():
    parents, labels, groups = np.array([0, 0, 1]), np.array([2, 0, 1, 0, 0, 2]), np.array([4, 1, 3, 2, 1, 4])
    predictions = np.array([2, 1, 1, 2, 0, 0])
    assert encode_outcomes(predictions, labels, parents, groups) == Outcomes(siblings="sr x r", others="rx")


def test_bootstrap_matches_normal_interval_and_resamples_groups_and_seeds():
    a, b = np.random.default_rng(0).random((2, 400)) < [[0.8], [0.7]]
    first, second = (np.where(is_correct, "r", "x") for is_correct in (a, b))
    difference = 100 * (a.astype(int) - b)
    margin = 1.96 * difference.std() / 20
    expected = pytest.approx(difference.mean() + np.array([0, -margin, margin]), abs=0.5)
    assert bootstrap_paired_difference({0: " ".join(first)}, {0: " ".join(second)}) == expected
    repeated = [dict.fromkeys(range(3), " ".join(letter * 9 for letter in letters)) for letters in (first, second)]
    assert bootstrap_paired_difference(*repeated) == expected
    assert bootstrap_paired_difference({0: "r r", 1: "x x"}, {0: "x x", 1: "x x", 2: "r r"}) == (50, 0, 100)
    assert bootstrap_paired_difference({0: "rr x"}, {0: "r rx"}) is None


def test_accuracy_interval_matches_normal_interval():
    is_correct = np.random.default_rng(0).random(900) < 0.7
    expected = 100 * (is_correct.mean() + 1.96 * is_correct.std() / 30 * np.array([0, -1, 1]))
    assert bootstrap_accuracy({0: " ".join(np.where(is_correct, "r", "s"))}) == pytest.approx(expected, abs=0.3)


def test_comparison_table_matches_cfbcnn_with_own_controls():
    def create_run(config, siblings):
        outcomes = Outcomes(siblings=siblings, others="r")
        return create_record(25 * (1 + siblings.count("r")), config=config, outcomes=outcomes)

    records = [create_run("cfbcnn_a", "rs r"), create_run("linear_a", "rs r"), create_run("control_fine_b", "rr r")]
    assert not build_control_sections(records)
    (section,) = build_control_sections([*records, create_run("control_fine_a", "xx r")])
    (table,) = section.tables
    assert list(table.cells["Model"]) == ["Linear", "Two fine streams", "CF-BCNN"]
    assert list(table.cells["Classes with siblings"]) == ["66.7", "33.3", "66.7"]
    (plot,) = section.interval_plots
    assert plot.intervals["Linear"][1] == (plot.x_ticks[0],) * 3
    assert plot.intervals["Two fine streams"][1].estimate > plot.x_ticks[0]
    assert list(table.cells["Difference"].str[:5]) == ["+0.0 ", "+25.0", ""]
    assert list(table.cells["Difference in coarse error rate"].str[:5]) == ["+0.0 ", "-50.0", ""]
