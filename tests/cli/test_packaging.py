import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that the checkout gains no build folder."""
    source = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    (source / "tests").symlink_to(ROOT / "tests")
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", build], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_the_package_s_every_file_and_no_other(wheel):
    files = [path for path in (ROOT / "src" / "rorqual").rglob("*") if path.is_file()]
    ours = {path.relative_to(ROOT / "src").as_posix() for path in files if path.suffix != ".pyc"}
    assert "rorqual/server/page/index.html" in ours
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == ours


def test_installing_keeps_the_torch_and_triton_that_are_there(wheel):
    (name,) = [name for name in wheel.namelist() if name.endswith("/METADATA")]
    lines = wheel.read(name).decode().splitlines()
    listed = [Requirement(line[15:]) for line in lines if line.startswith("Requires-Dist: ")]
    needed = {each.name: each for each in listed if "extra" not in str(each.marker)}
    assert not any("triton" in name for name in needed)
    for build in ("2.11.0+rocm7.14.0", "2.11.0+cu130", "2.13.0+cpu", "2.14.1"):
        assert build in needed["torch"].specifier
