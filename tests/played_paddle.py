"""As much of an installed Paddle as pip and the build's hooks read."""

import re
from pathlib import Path


def play_paddle(folder, distribution, version):
    # As in real builds, the code reports the release without the distribution's suffix.
    release = re.match(r"\d+\.\d+\.\d+", version)[0]
    cuda = "12.0" if distribution.endswith("gpu") else "False"
    record = f"{distribution.replace('-', '_')}-{version}.dist-info"
    files = {
        "paddle/__init__.py": "raise AssertionError('the build imported Paddle')",
        "paddle/base/libpaddle.so": "",
        "paddle/version/__init__.py": f"full_version = '{release}'\ncuda_version = '{cuda}'\n",
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n",
    }
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
