"""`Predictor`: images in memory, threads, embeddings and unknown images."""

import csv
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import write_images
from PIL import Image

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import Predictor, UserError
from cfbcnn_timm.data.decoding import decode_image
from cfbcnn_timm.inference.metrics import fit_unknown_threshold
from cfbcnn_timm.models.embedding import Embedding


@pytest.fixture(scope="module")
def predictor(model_directory, module_device):
    return Predictor(model_directory, device=module_device)


@pytest.fixture(scope="module")
def paths(unseen_image_directory):
    return sorted(unseen_image_directory.rglob("*.png"))


@pytest.fixture(scope="module")
def noise():
    return np.random.default_rng(0).integers(256, size=(4, 96, 96, 3), dtype=np.uint8)


def test_every_form_of_an_image_gives_its_file_result(predictor, paths):
    with Image.open(paths[0]) as image:
        array = np.array(image)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    (expected,) = predictor.predict(paths[0], top_k=3)
    with Image.open(paths[0]) as unread:
        forms = [paths[0].read_bytes(), unread, unread, array, tensor, tensor / 255, np.stack([array] * 2)]
        predictions = predictor.predict(forms, top_k=3)
    assert expected.path == str(paths[0]) and [prediction.path for prediction in predictions] == [None] * 8
    for actual in [*predictions, *predictor.predict(array, top_k=3), *predictor.predict(tensor[None], top_k=3)]:
        assert [entry.fine for entry in actual.top] == [entry.fine for entry in expected.top]
        assert actual.confidence == pytest.approx(expected.confidence, abs=1e-4)


def test_pil_image_gets_orientation_and_transparency_of_its_file(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    samples = np.random.default_rng(0).integers(256, size=(9, 14, 4), dtype=np.uint8)
    for name in ("a.png", "a.tiff"):
        Image.fromarray(samples).save(tmp_path / name, exif=exif)
        with Image.open(tmp_path / name) as image:
            np.testing.assert_array_equal(decode_image(image, (8, 8)), decode_image(str(tmp_path / name), (8, 8)))


def test_unreadable_image_gets_error_row_but_no_embedding(predictor, paths):
    predictions = predictor.predict([b"text", paths[0]])
    assert predictions[0].error.startswith("image 0: not an image") and predictions[1].fine
    assert predictions[0].is_unknown is None and predictor.predict([]) == []
    with pytest.raises(UserError, match="image 1: not an image"):
        predictor.embed([paths[0], b"text"])


def test_threads_with_different_batch_sizes_get_serial_results(predictor, paths):
    batches = [paths[index : index + 1 + index % 3] for index in range(16)]
    expected = list(map(predictor.predict, batches))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(predictor.predict, batches)) == expected


def test_embeddings_preserve_cosines_of_descriptors(predictor, model_directory, paths):
    network = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        features = network.forward_features(torch.stack([transform(Image.open(path)) for path in paths]))
        descriptors = F.normalize(network.forward_head(features, pre_logits=True)).numpy()
    embeddings = predictor.embed(paths)
    assert embeddings.shape == (20, 1024) and embeddings.dtype == np.float32 and predictor.embed([]).shape == (0, 1024)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(embeddings @ embeddings.T, descriptors @ descriptors.T, atol=0.1)


def test_embedding_signs_never_change():
    assert Embedding(2000).signs[:12].tolist() == [-1, 1, 1, -1, 1, 1, 1, 1, 1, 1, 1, -1]


@pytest.mark.parametrize("held_out_count", [19, 50, 500])
def test_threshold_flags_five_percent_of_new_known_scores(held_out_count):
    thresholds = [fit_unknown_threshold(torch.rand(held_out_count)) for _ in range(1000)]
    assert np.mean(thresholds) == pytest.approx(0.05, abs=0.005)  # a uniform score is below t with probability t


def test_unknown_images_are_flagged_by_predictor_command_and_onnx(predictor, model_directory, noise, tmp_path, capfd):
    directory = write_images(tmp_path / "images", 10, seed=2)
    for index, pixels in enumerate(noise):
        Image.fromarray(pixels).save(directory / f"z{index}.png")
    predictions = predictor.predict(directory)
    flags = [prediction.is_unknown for prediction in predictions]
    assert flags[-4:] == [True] * 4 and np.mean(flags[:-4]) < 0.3

    main(["predict", str(model_directory), str(directory), "--format", "csv"])
    header, *rows = csv.reader(io.StringIO(capfd.readouterr().out))
    assert header[-2:] == ["error", "is_unknown"] and [row[-1] for row in rows] == list(map(str, flags))
    cfbcnn_timm.export(model_directory, tmp_path / "m.onnx")
    images = np.stack([decode_image(prediction.path, (96, 96)) for prediction in predictions])
    assert (
        onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["is_unknown"], {"images": images})[0].tolist() == flags
    )


def test_statistics_survive_saving_but_not_further_training(model_directory, noise, tmp_path):
    network = cfbcnn_timm.load(model_directory)
    cfbcnn_timm.save(network, tmp_path)
    assert Predictor(tmp_path).predict(noise[0])[0].is_unknown is True
    next(network.streams.parameters()).data += 0.01
    assert Predictor(network).predict(noise[0])[0].is_unknown is None
    cfbcnn_timm.save(network, tmp_path)
    assert not (tmp_path / "statistics.safetensors").exists()


@pytest.mark.parametrize("size", [0, 100, 5000])
def test_truncated_statistics_file_is_named(model_directory, tmp_path, size):
    path = shutil.copytree(model_directory, tmp_path / "model") / "statistics.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(UserError, match=r"statistics\.safetensors is corrupt"):
        Predictor(path.parent)
