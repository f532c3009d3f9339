from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import TINY_RECIPE, Workbench, have_equal_weights

from cfbcnn_timm.data import tensor_cache
from cfbcnn_timm.data.tensor_store import DeviceTensorStore, PartialTensorStore, StreamingTensorStore
from cfbcnn_timm.runtime.distributed import DistributedContext


@pytest.mark.parametrize(
    ("budget_bytes", "max_bytes", "store_type"),
    [
        (3600, 0, DeviceTensorStore),
        (3599, 3840, StreamingTensorStore),
        (0, 1536, PartialTensorStore),
        (0, 0, PartialTensorStore),
    ],
)
def test_store_returns_same_rows_within_any_limit(device, tmp_path, monkeypatch, budget_bytes, max_bytes, store_type):
    monkeypatch.setattr(tensor_cache, "MAX_CACHE_BYTES", max_bytes)
    monkeypatch.setattr(tensor_cache, "SHARD_BYTES", 1000)
    values = torch.randn(300, 2, 3, device=device).bfloat16()
    cache = tensor_cache.TensorCache(tmp_path, DistributedContext(), budget_bytes)
    store = cache.get_store(
        "key", 300, lambda batches: (values[rows] for rows in batches), batch_size=32, description=""
    )
    batches = [
        np.array([299, 0, 128, 0, 127]),
        np.array([5]),
        np.array([200, 201]),
        np.random.default_rng(0).permutation(300),
    ]
    for actual, rows in zip(store.iterate_batches(batches), batches, strict=True):
        assert torch.equal(actual, values[rows])
    assert type(store) is store_type and cache.free_bytes >= 0
    assert sum(np.load(path).nbytes for path in tmp_path.glob("key/*")) == min(max_bytes, 3600)


def test_complete_shards_are_reused_by_later_run(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_cache, "SHARD_BYTES", 80)
    computed_rows = []

    def compute(batches):
        computed_rows.extend(np.concatenate(batches).tolist())
        return (torch.from_numpy(rows)[:, None] for rows in batches)

    for _ in range(2):
        cache = tensor_cache.TensorCache(tmp_path, DistributedContext(), 0)
        store = cache.get_store("key", 30, compute, batch_size=5, description="", row_template=torch.zeros(1).long())
        assert store.get_batch(np.arange(30)).flatten().tolist() == list(range(30))
        next(tmp_path.glob("key/10_20_*")).unlink()
    assert computed_rows == [*range(30), *range(10, 20)]


@pytest.mark.parametrize("view_count", [0, 2])
def test_training_result_is_independent_of_memory_budget(device, image_directory, tmp_path, view_count):
    resident, streaming = (Workbench(image_directory, tmp_path / str(size), budget_bytes=size) for size in (2**30, 0))
    recipe = replace(TINY_RECIPE, views=view_count)
    assert have_equal_weights(*(bench.train_model("cfbcnn_test_resnet", recipe) for bench in (resident, streaming)))
    assert not list(resident.cache.directory.rglob("*.npy")) and list(streaming.cache.directory.rglob("*.npy"))
