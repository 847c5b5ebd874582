"""Installs `common/` as `diffusion_stages`, which a user's own `common` can't hide, and points the scripts at it."""

import re
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildRenamed(build_py):
    def run(self) -> None:
        if self.editable_mode:  # the checkout answers to both names as it is
            return
        built = Path(self.build_lib)
        for earlier in ("common", "diffusion_stages"):  # a past build's modules would go into the wheel too
            shutil.rmtree(built / earlier, ignore_errors=True)
        super().run()
        (built / "diffusion_stages.py").unlink()
        (built / "common").rename(built / "diffusion_stages")
        for script in built.glob("*.py"):
            script.write_bytes(re.sub(rb"(?m)^from common\b", b"from diffusion_stages", script.read_bytes()))


setup(cmdclass={"build_py": BuildRenamed})
