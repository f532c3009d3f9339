import functools
import http.server
import tarfile
import threading

import pytest
from PIL import Image

from cfbcnn_timm import UserError
from cfbcnn_timm.data import sources
from cfbcnn_timm.data.dataset import LabeledDataset
from cfbcnn_timm.data.sources import downloads, grocery


def test_grocery_matches_published_lists(shared_data):
    dataset = LabeledDataset.from_manifest(sources.read_manifest(shared_data / "grocery"))
    assert (dataset.name, len(dataset.train), len(dataset.val), len(dataset.test)) == ("grocery", 2640, 296, 2485)
    assert [len(set(level)) for level in dataset.hierarchy.get_levels(3)] == [3, 43, 81]
    assert dataset.is_named
    rows = [line.split(", ") for line in (shared_data / "grocery" / "test.txt").read_text().splitlines()]
    assert dataset.test.labels.tolist() == [int(row[1]) for row in rows]
    assert dataset.hierarchy.parents[dataset.test.labels].tolist() == [int(row[2]) for row in rows]


def test_grocery_train_directory_has_published_hierarchy(shared_data):
    dataset = LabeledDataset.from_manifest(sources.read_manifest(shared_data / "grocery" / "train"))
    hierarchy = dataset.hierarchy
    assert (dataset.errors, dataset.is_named) == ([], False)
    assert (len(hierarchy.fine), len(set(hierarchy.coarse))) == (81, 43)


@pytest.fixture
def archive_server(tmp_path, monkeypatch):
    """Serve a minimal dataset on loopback. Yield its directory, a function that archives it, and the request log."""
    directory = tmp_path / "source" / "dataset"
    for split in grocery.SPLITS:
        (directory / split / "Fruit").mkdir(parents=True)
        for label in range(2):
            Image.new("RGB", (4, 4), label).save(directory / split / "Fruit" / f"{label}.jpg")
        (directory / f"{split}.txt").write_text(f"{split}/Fruit/0.jpg, 0, 0\n{split}/Fruit/1.jpg, 1, 0\n")
    header = "Class Name (str),Class ID (int),Coarse Class Name (str),Coarse Class ID (int)"
    (directory / "classes.csv").write_text(f"{header}\nGala,0,Apple,0\nFuji,1,Apple,0\n")
    requests = []

    def write_archive():
        with tarfile.open(tmp_path / "archive.tar.gz", "w:gz") as archive:
            archive.add(directory.parent, f"GroceryStoreDataset-{grocery.COMMIT}")
        return tmp_path / "archive.tar.gz"

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(grocery, "URL", f"http://127.0.0.1:{server.server_port}/archive.tar.gz")
        monkeypatch.setattr(grocery, "DIGEST", grocery.hash_contents(directory))
        monkeypatch.setattr(
            downloads, "cached_assets_path", functools.partial(downloads.cached_assets_path, assets_dir=tmp_path)
        )
        yield directory, write_archive, requests
        server.shutdown()


def test_download_is_cached(archive_server):
    _, write_archive, requests = archive_server
    write_archive()
    for _ in range(2):
        dataset = LabeledDataset.from_manifest(sources.read_manifest("grocery"))
        assert (dataset.name, dataset.hierarchy.fine) == ("grocery", ["Gala", "Fuji"])
    assert len(requests) == 1


def test_download_succeeds_after_failed_attempts(archive_server):
    directory, write_archive, _ = archive_server
    with pytest.raises(UserError, match=r"cannot download .*404"):
        sources.read_manifest("grocery")
    archive = write_archive()
    archive.write_bytes(archive.read_bytes()[:400])
    with pytest.raises(UserError, match=r"cannot extract archive\.tar\.gz"):
        sources.read_manifest("grocery")
    image_path = directory / "test" / "Fruit" / "1.jpg"
    original = image_path.read_bytes()
    image_path.write_bytes(original + b"!")
    write_archive()
    with pytest.raises(UserError, match="digest differs"):
        sources.read_manifest("grocery")
    modified = sources.read_manifest(directory)
    assert (modified.name, modified.is_named) == ("grocery-modified", False)
    image_path.write_bytes(original)
    write_archive()
    assert sources.read_manifest("grocery").name == "grocery"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_resaved_lists_keep_the_digest(archive_server, encoding):
    directory, _, _ = archive_server
    for file in [directory / "classes.csv", *directory.glob("*.txt")]:
        text = file.read_text().replace(",", ";").replace("/", "\\").replace("1;", "1.0;")
        file.write_text(f"sep=;\n{text};;\n", encoding, newline="\r\n")
    assert sources.read_manifest(directory).is_named
