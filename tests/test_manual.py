"""Runs the examples of the manual's task pages, in order and as they are written."""

import inspect
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
from conftest import ROOT, write_images

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm.data.sources import NAMED_DATASETS
from cfbcnn_timm.models.pooling import POOLINGS


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    hub = tmp_path / "hub"
    functions = {
        "create_repo": lambda name, private: SimpleNamespace(repo_id=f"user/{name}"),
        "upload_folder": lambda repo_id, folder_path: shutil.copytree(folder_path, hub / repo_id),
        "snapshot_download": lambda repo_id: str(hub / repo_id),
    }
    for name, function in functions.items():
        monkeypatch.setattr(huggingface_hub, name, function)
    download = timm.models._hub.hf_hub_download

    def download_file(repo_id, filename, **options):
        return str(hub / repo_id / filename) if repo_id.startswith("user/") else download(repo_id, filename, **options)

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download_file)


@pytest.mark.parametrize(
    ("page", "expected_files"),
    [
        ("serving", []),
        ("hierarchy", []),
        ("maintenance", ["model2/statistics.safetensors", "model3/config.json", "audit.html"]),
        ("research", ["run1/logs/run1", "run2/metrics.csv", "hub/user/my-model", "runs/bench/tables.tex"]),
    ],
)
def test_examples_run(page, expected_files, device, model_directory, mock_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(model_directory)
    write_images(Path("photos"), 5)
    write_images(Path("new-photos"), 2, seed=1)
    write_images(Path("new-products"), 3, shapes=["triangle"], textures=["checked"])
    blocks, namespace = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S), {}
    namespace["__name__"] = __name__
    try:
        for language, text in blocks:
            if language == "python":
                exec(text, namespace)
            elif language == "toml":
                Path(text.split()[1]).write_text(text)
            else:
                for line in text.splitlines():
                    main(shlex.split(line)[1:])
    finally:
        POOLINGS.pop("diagonal", None)
        NAMED_DATASETS.pop("shop", None)
    assert len(blocks) >= 2 and [name for name in expected_files if not Path(name).exists()] == []


def test_api_page_has_every_export_with_its_parameters():
    text = (ROOT / "docs" / "api.md").read_text()
    cells = " ".join(line.split("|")[1] for line in text.splitlines() if line.startswith("| `"))
    signatures = dict(re.findall(r"`(\w+)\(?([^`)]*)", cells))
    assert sorted(signatures) == sorted(cfbcnn_timm.__all__)
    for name, parameters in signatures.items():
        if names := re.findall(r"\w+", parameters):
            assert list(inspect.signature(getattr(cfbcnn_timm, name)).parameters)[: len(names)] == names


def test_links_have_targets():
    def list_anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return ["", *(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)]

    broken_links = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append((page.name, name, anchor))
    assert broken_links == []
