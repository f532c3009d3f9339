"""`Predictor` against timm on the same saved model, and its unknown flags and embeddings on CUB."""

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from commands import list_files, run_cli, write_table
from PIL import Image

import cfbcnn_timm
from cfbcnn_timm.data.decoding import decode_images
from cfbcnn_timm.models.class_statistics import compute_similarities
from cfbcnn_timm.runtime.devices import get_default_device


@pytest.fixture(scope="module")
def model_directory(request, grocery_directory, tmp_path_factory):
    if not (directory := request.config.getoption("--model")):
        run_cli("train", grocery_directory, "--out", directory := tmp_path_factory.mktemp("model"))
    return directory


@pytest.fixture(scope="module")
def classifiers(model_directory, tmp_path_factory):
    """Functions from files to probabilities."""
    device, predictor = get_default_device(), cfbcnn_timm.Predictor(model_directory)
    network = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    cfbcnn_timm.export(model_directory, path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the others
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    @torch.inference_mode()
    def run_timm(files):
        batch = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
        return network(batch.to(device)).softmax(1).amax(1).tolist()

    def run_onnx(files):
        pixels, _ = decode_images([(file, file) for file in files], predictor.image_size, predictor.resize_mode)
        return session.run(["probabilities"], {"images": pixels.numpy()})[0].max(1).tolist()

    return lambda files: [prediction.confidence for prediction in predictor.predict(files)], run_timm, run_onnx


@pytest.mark.parametrize(("image_count", "rounds"), [(1, 15), (64, 1)])
def test_predictor(compare_timings, benchmark, classifiers, model_directory, grocery_directory, image_count, rounds):
    files, results = sorted(map(str, (grocery_directory / "val").rglob("*.jpg")))[:image_count], {}
    benchmark.extra_info["backbones"] = cfbcnn_timm.load(model_directory).backbones
    ours, run_timm, run_onnx = classifiers
    compare_timings(
        lambda: results.update(ours=ours(files)),
        timm=lambda: results.update(timm=run_timm(files)),
        onnxruntime=lambda: results.update(onnxruntime=run_onnx(files)),
        rounds=rounds,
        warmup_rounds=int(rounds > 1),
    )
    assert results["ours"] == pytest.approx(results["timm"], abs=1e-3) == results["onnxruntime"]


def compute_recall(vectors, labels):
    vectors = F.normalize(vectors)
    return 100 * np.mean(labels[(vectors @ vectors.T).fill_diagonal_(-1).argmax(1)] == labels)


def test_unknown_images_and_embeddings(benchmark, report_metrics, cub, grocery_directory, train_options, tmp_path):
    """Train on a random half of the species. Score every fourth test image, and Grocery's validation images."""
    is_known = np.random.default_rng(0).permutation(len(cub.hierarchy.fine)) % 2 == 0
    selected = is_known[cub.train.labels]
    table = write_table(
        tmp_path / "half.csv", list_files(cub.train)[selected], cub.train.labels[selected], cub.hierarchy
    )
    benchmark.pedantic(run_cli, ("train", table, "--out", tmp_path / "model", *train_options))
    predictor, labels = cfbcnn_timm.Predictor(tmp_path / "model"), cub.test.labels[::4]
    batches = np.array_split(np.arange(len(cub.test))[::4], 32)
    descriptors = torch.cat(
        [predictor.compute_classifier_inputs(cub.test.decode_images(batch, predictor.image_size)) for batch in batches]
    )
    # `embed` and `predict` would each repeat that pass.
    embeddings = predictor.embedding.cpu()(descriptors)
    flags = (compute_similarities(embeddings, predictor.class_embeddings) < predictor.unknown_threshold).numpy()
    other_predictions = cfbcnn_timm.predict(tmp_path / "model", grocery_directory / "val")
    percentages = {
        "known_flagged": 100 * flags[is_known[labels]].mean(),
        "withheld_flagged": 100 * flags[~is_known[labels]].mean(),
        "other_flagged": 100 * np.mean([prediction.is_unknown for prediction in other_predictions]),
        "descriptor_recall": compute_recall(descriptors, labels),
        "embedding_recall": compute_recall(embeddings, labels),
    }
    report_metrics(images=len(labels), descriptor_size=descriptors.shape[1], **percentages)
    assert percentages["known_flagged"] < 10 < percentages["withheld_flagged"] < percentages["other_flagged"]
