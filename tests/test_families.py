"""Every timm family as a stream. `pytest -m "long or not long" tests/test_families.py` runs them all."""

import pytest
import timm
import torch

import cfbcnn_timm  # noqa: F401

# The smallest model of each family in the default sample. Searching for it builds every model of the family.
SAMPLE_BACKBONES = {
    "coat": "coat_tiny",
    "crossvit": "crossvit_tiny_240",
    "hiera": "hiera_tiny_224",
    "hrnet": "hrnet_w18_small",
    "levit": "levit_128s",
    "mlp_mixer": "gmlp_ti16_224",
    "mobilevit": "mobilevit_xxs",
    "regnet": "regnetx_002",
    "swin_transformer_v2": "swinv2_tiny_window8_256",
}
OTHER_FAMILIES = sorted(set(timm.list_modules()) - {"registry", *SAMPLE_BACKBONES})


def find_smallest_backbone(family):
    def count_parameters(name):
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name, num_classes=0).parameters())

    return min(timm.list_models(module=family, exclude_filters=["test_*", "*pruned"]), key=count_parameters)


@pytest.mark.parametrize(
    "family", [*SAMPLE_BACKBONES, *[pytest.param(family, marks=pytest.mark.long) for family in OTHER_FAMILIES]]
)
def test_family_gets_finite_gradients_with_backbone_of_other_type(family):
    name = SAMPLE_BACKBONES.get(family) or find_smallest_backbone(family)
    has_attention = any("attn" in key for key in timm.create_model(name, device="meta").state_dict())
    backbones = ["test_resnet" if has_attention else "test_vit", name]
    model = timm.create_model("cfbcnn", backbones=backbones, img_size=128, num_classes=3)
    torch.nn.functional.cross_entropy(model(torch.randn(2, 3, 128, 128)), torch.tensor([0, 2])).backward()
    assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
