import re
import subprocess
import sys
from pathlib import Path

import titan_mxfp8

ROOT = Path(__file__).parents[1]


def test_the_page_has_a_working_example_of_each_public_name():
    page = (ROOT / "docs/python-api.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert [name for name in titan_mxfp8.__all__ if f"titan_mxfp8.{name}(" not in code] == []
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
