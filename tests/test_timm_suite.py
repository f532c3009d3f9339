"""timm's own model tests, fetched in its source distribution and run on our names."""

import os
import re
import subprocess
import sys
import tarfile

import pytest
import timm

import cfbcnn_timm  # noqa: F401


@pytest.mark.long
def test_timm_model_tests_pass_on_registered_models(tmp_path):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "timm", "--dest", tmp_path]
    subprocess.run([*pip, f"timm=={timm.__version__}"], check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        source = archive.extractfile(f"timm-{timm.__version__}/tests/test_models.py").read().decode()
    # timm runs its tests of `forward_intermediates` on a list of its own modules, to which ours is added.
    assert "FEAT_INTER_FILTERS = [" in source
    (tmp_path / "test_models.py").write_text(
        source.replace("FEAT_INTER_FILTERS = [", "FEAT_INTER_FILTERS = ['registry',")
    )
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-W", "ignore", "-k", "bcnn or linear_cnn"]
    env = os.environ | {"TORCH_BACKEND": "cfbcnn_timm"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    print(result.stdout[-6000:])
    assert result.returncode == 0
    # Of timm's ten tests for each name, it skips the one for TorchScript.
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 9 * len(timm.list_models(module="registry"))
