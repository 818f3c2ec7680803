"""Every Python example in the docs runs, and prints what its `#>` lines say."""

import re

import pytest

from tests.support.helpers import ROOT, python

EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, provider, tmp_path):
    provider.script = ["Done."] * 5
    with python("-c", EXAMPLES[name], cwd=tmp_path, env=provider.env()) as process:
        out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    if expected := re.findall(r"^# ?> (.*)", EXAMPLES[name], re.MULTILINE):
        assert out.splitlines() == expected
