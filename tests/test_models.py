import copy
import re
import subprocess
import sys

import httpx2
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import DEVICES
from safetensors import SafetensorError

import cfbcnn_timm
from cfbcnn_timm import UserError

TINY_ARGUMENTS = {"backbones": ["test_resnet"] * 2, "img_size": 64, "num_classes": 5, "descriptor_size": 2048}
SPLIT_BACKBONES = ["resnet18", "vgg11_bn", "inception_v3", "convnext_atto", "efficientnet_b0", "mobilenetv3_small_050"]


def create_tiny_model(**kwargs):
    return timm.create_model("cfbcnn", **TINY_ARGUMENTS | kwargs)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_import_loads_no_heavy_library():
    code = "import sys, cfbcnn_timm; print(sorted({'datasets', 'pandas', 'accelerate'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("kind", ["cfbcnn", "bcnn"])
@pytest.mark.parametrize("weights", ["resnet18.tv_in1k", "resnet50.tv_in1k", "vgg16.tv_in1k", "convnext_tiny.fb_in22k"])
def test_presets_pin_weight_tags_and_share_no_stages(kind, weights):
    model = timm.create_model(f"{kind}_{weights.partition('.')[0]}", num_classes=81, device="meta")
    assert model.backbones == [weights, weights] and len(model.trunk) == 0
    assert model(torch.empty(2, 3, 150, 150, device="meta")).shape == (2, 81)
    if weights.startswith("resnet50"):
        assert 47e6 < count_parameters(model) <= 53e6


def test_pretrained_streams_match_imagenet_backbone():
    model = timm.create_model("cfbcnn_resnet18", pretrained=True, num_classes=3).eval()
    x = torch.randn(1, 3, 64, 64)
    expected = timm.create_model("resnet18.tv_in1k", pretrained=True).eval().forward_features(x)
    torch.testing.assert_close(model.forward_features(x), torch.cat([expected, expected], dim=1))


@pytest.mark.parametrize("pooling", ["full", "grouped"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
def test_network_outputs_and_gradients_match_equations(pooling, dtype, tolerance):
    coarse, fine = (timm.create_model("test_resnet", zero_init_last=False).double().eval() for _ in range(2))
    for backbone in (coarse, fine):
        backbone._model_args.pop("zero_init_last")
    model = cfbcnn_timm.join(coarse, fine, pooling=pooling, descriptor_size=2304, num_classes=5).to(dtype).eval()
    for stream, backbone in enumerate((coarse, fine)):  # the references need the same rounded weights
        backbone.to(torch.float32).double()
        assert torch.equal(model.get_stages(stream)[0].layers.bn1.weight.double(), backbone.bn1.weight)
    x, labels = torch.randn(3, 3, 64, 64), torch.tensor([0, 3, 4])
    weight, bias = (p.detach().double().requires_grad_() for p in model.head.fc.parameters())

    a, b = coarse.forward_features(x.double()), fine.forward_features(x.double())
    y = torch.einsum("nihw,njhw->nij", a, b) / 4
    if pooling == "grouped":
        y = torch.stack([y[:, start : start + 24, start : start + 24] for start in range(0, 96, 24)], dim=1)
    z = (y / (y.abs() + 1e-4).sqrt()).flatten(1)
    expected = 16 * z / ((z * z).sum(1, keepdim=True) + 1e-4).sqrt() @ weight.T + bias
    logits = model(x.to(dtype))
    for output in (expected, logits):
        F.cross_entropy(output, labels).backward()

    pairs = [(logits, expected), (model.head.fc.weight.grad, weight.grad), (model.head.fc.bias.grad, bias.grad)]
    for stream, backbone in enumerate((coarse, fine)):
        pairs.append((model.get_stages(stream)[0].layers.conv1[0].weight.grad, backbone.conv1[0].weight.grad))
    for actual, reference in pairs:
        assert (actual - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize("pooling", ["full", "grouped", "compact", "mpncov"])
@pytest.mark.parametrize(("name", "options"), [("SGD", {"lr": 0.01, "momentum": 0.9}), ("AdamW", {"lr": 1e-3})])
def test_loss_decreases_with_standard_optimizer(pooling, name, options):
    model, x, labels = create_tiny_model(pooling=pooling), torch.randn(10, 3, 64, 64), torch.arange(10) % 5
    optimizer = getattr(torch.optim, name)(model.parameters(), **options)
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_matches_fp32(dtype, device):
    model, x = create_tiny_model().to(device), torch.randn(4, 3, 64, 64, device=device)
    with torch.autocast(device, dtype):
        logits = model(x)
    logits.float().sum().backward()
    torch.testing.assert_close(logits.float(), model(x), atol=0.05, rtol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("name", [*SPLIT_BACKBONES, "test_vit"])
def test_stages_match_backbone_features_and_shared_stages_run_once(name):
    backbone = timm.create_model(name, num_classes=0).eval()
    image_size = backbone.pretrained_cfg["input_size"][1] if name == "test_vit" else 96
    x = torch.randn(1, 3, image_size, image_size)
    expected = backbone.forward_features(x)
    if name == "test_vit":
        expected = expected[:, 1:].mT.unflatten(2, (10, 10))
    if name.startswith("convnext"):
        expected = backbone.head.norm(expected)
    unshared = cfbcnn_timm.join(backbone, backbone, img_size=image_size).eval()
    shared = cfbcnn_timm.join(backbone, backbone, shared_stages=-1, img_size=image_size).eval()
    calls = []
    shared.trunk[0].register_forward_hook(lambda *_: calls.append(1))
    for model in (unshared, shared):
        for features in model.forward_features(x).chunk(2, dim=1):
            pooled = F.max_pool2d(features, 2) if name.startswith("vgg") else features
            torch.testing.assert_close(pooled, expected, atol=0, rtol=0)
    assert calls == [1]
    assert count_parameters(unshared) - count_parameters(shared) == count_parameters(shared.trunk) > 0


def test_save_stores_fully_shared_streams_once(tmp_path):
    cfbcnn_timm.save(create_tiny_model(shared_stages="all"), tmp_path)
    model = cfbcnn_timm.load(tmp_path)
    assert count_parameters(model) - count_parameters(model.head) == count_parameters(
        timm.create_model("test_resnet", num_classes=0)
    )


def test_streams_use_own_normalization_size_and_grid():
    vit, cnn = timm.create_model("test_vit").eval(), timm.create_model("resnet18.tv_in1k").eval()
    model = cfbcnn_timm.join(vit, cnn, img_size=160, num_classes=2).eval()
    image = torch.rand(1, 3, 160, 160)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    tokens = vit.forward_features((image - 0.5) / 0.5)[:, 1:]
    features = model.forward_features((image - mean) / std)
    torch.testing.assert_close(features[:, :64], tokens.mT.unflatten(2, (10, 10)), atol=1e-4, rtol=0)
    assert features.shape == (1, 64 + 512, 10, 10)
    assert model(torch.randn(1, 3, 100, 220)).shape == (1, 2)


def test_join_rejects_classifiers_it_cannot_reproduce():
    classifier = timm.create_model("test_resnet")
    with pytest.raises(UserError, match="act_layer"):
        cfbcnn_timm.join(classifier, timm.create_model("test_resnet", act_layer="silu"))
    with pytest.raises(UserError, match="shared_stages=2"):
        cfbcnn_timm.join(classifier, timm.create_model("test_resnet"), shared_stages=2)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (
            {"backbones": ["resnet50"] * 2, "pooling": "full", "num_classes": 10**6},
            r"4,194,304 x 1,000,000 .* GiB.*grouped",
        ),
        ({"pooling": "max"}, "unknown pooling 'max'"),
        ({"coarse_backbone": "hf-hub:timm/resnet18.a1_in1k"}, "not a timm backbone"),
        ({"coarse_backbone": "cfbcnn"}, "not a timm backbone"),
        ({"coarse_backbone": "resnet18.nothing"}, "no weights tagged"),
        ({"coarse_backbone": "test_vit", "shared_stages": 1}, "one backbone"),
        ({"shared_stages": 6}, "at most 5"),
        ({"descriptor_size": 5}, "at least 96"),
        ({"img_size": 10**5}, "image size"),
        ({"backbones": "resnet18"}, "backbones must be a list of names, got 'resnet18'"),
        ({"input_stats": [[[0.5] * 3] * 2]}, "input_stats must have 2 entries, one per backbone, got 1"),
        ({"features_only": True, "out_indices": [9]}, r"out_indices .* 5 levels, got \[9\]"),
    ],
)
def test_create_model_rejects_invalid_arguments(kwargs, message):
    with pytest.raises(UserError, match=message):
        create_tiny_model(**kwargs)


INVALID_VALUES = {
    "num_classes": ["5", -1, 2.5, True],
    "in_chans": [0, "3"],
    "hidden_size": [-1, [8]],
    "descriptor_size": [0, "big", 2048.5],
    "shared_stages": ["most", 1.5, [1]],
    "img_size": ["64", 64.5, (64,), (3, 64, 64), (64, None), 0],
    "pooling": [["full"]],
    "global_pool": [5],
    "coarse_backbone": [5],
    "drop_rate": [2, "0.1", float("nan")],
    "drop_path_rate": [-1],
    "hierarchy": [["a"], {"coarse": ["x"]}, {"fine": 5}],
    "input_stats": [5, [[0.5]], [[[0.5] * 3, [0] * 3]] * 2, [[["a"] * 3] * 2] * 2, [[[0.5] * 3, [1]]] * 2],
    "device": ["gpu", "cuda:99", 1.5],
    "dtype": ["float32", torch.int64],
    "cache_dir": [5],
    "out_indices": ["last"],
}


@pytest.mark.parametrize(("name", "value"), [(name, x) for name, values in INVALID_VALUES.items() for x in values])
def test_create_model_and_join_name_invalid_parameter_and_value(name, value):
    message = f"^{name} must be .*, got {re.escape(repr(value))}$"
    with pytest.raises(UserError, match=message):
        create_tiny_model(**{name: value})
    if name != "input_stats":  # join takes these from the classifiers
        with pytest.raises(UserError, match=message):
            cfbcnn_timm.join(*[timm.create_model("test_resnet")] * 2, **{name: value})


@pytest.mark.parametrize("classifier", [None, "resnet18", torch.nn.Linear(2, 2), torch.zeros(2)])
def test_join_rejects_classifier_of_wrong_type(classifier):
    with pytest.raises(UserError, match=f"^classifiers must be .*, got {type(classifier).__name__}$"):
        cfbcnn_timm.join(classifier, timm.create_model("test_resnet"))


@pytest.mark.parametrize(("name", "value"), [("model_name", "resnet18"), ("features_only", True)])
def test_join_rejects_arguments_that_create_no_network(name, value):
    with pytest.raises(UserError, match=f"{name}.{value!r}"):
        cfbcnn_timm.join(*[timm.create_model("test_resnet")] * 2, **{name: value})


def test_numpy_arguments_are_saved(tmp_path):
    model = create_tiny_model(num_classes=np.int64(3), hidden_size=np.int32(8), img_size=(np.int64(32), np.int64(64)))
    cfbcnn_timm.save(model, tmp_path)
    assert cfbcnn_timm.load(tmp_path).config == model.config


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backbone", ["test_resnet", "crossvit_tiny_240"])  # CrossViT has unused parameters
def test_model_created_without_autograd_is_trainable(tmp_path, mode, backbone):
    with mode():
        created = create_tiny_model(fine_backbone=backbone, img_size=240)
        joined = cfbcnn_timm.join(timm.create_model("test_resnet"), timm.create_model(backbone), num_classes=5)
        cfbcnn_timm.save(joined, tmp_path)
        loaded = cfbcnn_timm.load(tmp_path)
        assert not torch.is_grad_enabled()
    for model in (created, joined, loaded):
        model.train()(torch.randn(2, 3, 64, 64)).sum().backward()
        assert all(parameter.grad is not None and not parameter.is_inference() for parameter in model.parameters())


@pytest.mark.parametrize("pooling", ["full", "grouped", "compact", "mpncov", "spatial"])
def test_compile_and_export_match_eager(pooling):
    model, x = create_tiny_model(pooling=pooling).eval(), torch.randn(3, 3, 64, 64)
    exported = torch.export.export(model, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    torch.compiler.reset()
    for variant in (exported, torch.compile(model, fullgraph=True, backend="eager")):
        torch.testing.assert_close(variant(x), model(x))


@pytest.mark.long
@pytest.mark.parametrize("pooling", ["full", "grouped"])
def test_inductor_gradients_match_eager(pooling):
    model, x = create_tiny_model(pooling=pooling, coarse_backbone="test_vit"), torch.randn(4, 3, 64, 64)
    variants = (model, torch.compile(model, fullgraph=True))
    gradients = [torch.autograd.grad(variant(x).sum(), model.head.fc.weight) for variant in variants]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", ["vgg11", "test_convnext", "test_byobnet"])
def test_gradient_checkpointing_saves_memory_with_equal_gradients(name):
    model, x = create_tiny_model(backbones=[name] * 2).eval(), torch.randn(2, 3, 64, 64)

    def run_backward():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.numel()), t)[1], lambda t: t):
            loss = model(x).square().sum()
        return sum(saved), torch.autograd.grad(loss, list(model.parameters()))

    baseline_count, expected = run_backward()
    model.set_grad_checkpointing()
    checkpointed_count, gradients = run_backward()
    torch.testing.assert_close(gradients, expected)
    assert checkpointed_count < baseline_count * 0.7


@pytest.mark.parametrize("fine", ["test_resnet", "test_vit", "test_byobnet"])
def test_feature_extraction_matches_feature_info(fine):
    model, x = create_tiny_model(fine_backbone=fine).eval(), torch.randn(1, 3, 64, 64)
    last_level, levels = model.forward_intermediates(x)
    assert torch.equal(last_level, model.forward_features(x))
    assert [level.shape[1] for level in levels] == [info["num_chs"] for info in model.feature_info]
    pruned = copy.deepcopy(model)
    pruned.prune_intermediate_layers([0, 1])
    torch.testing.assert_close(pruned.forward_intermediates(x, [0, 1], intermediates_only=True), levels[:2])
    assert count_parameters(pruned) < count_parameters(model)
    assert len(create_tiny_model(fine_backbone=fine, features_only=True, out_indices=(1, -1))(x)) == 2
    assert create_tiny_model(fine_backbone=fine, num_classes=0)(x).norm().item() == pytest.approx(16, rel=1e-3)


def test_network_accepts_grayscale_input():
    assert create_tiny_model(in_chans=1, coarse_backbone="test_vit")(torch.randn(2, 1, 64, 64)).shape == (2, 5)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError("offline\nand more"), "offline"),
        (TimeoutError(), "TimeoutError"),
        (httpx2.RemoteProtocolError("peer closed connection"), "peer closed connection"),
        (SafetensorError("incomplete metadata"), "incomplete metadata"),
    ],
)
def test_create_model_reports_cause_of_failed_download(monkeypatch, error, cause):
    def raise_error(*args, **kwargs):
        raise error

    monkeypatch.setattr(timm.models._builder, "load_pretrained", raise_error)
    with pytest.raises(UserError, match=f"^cannot download the weights of test_resnet.*: {cause}$"):
        create_tiny_model(pretrained=True)
