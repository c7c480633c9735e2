"""The examples in the manual and in the wrappers' docstrings run, and the manual's links hold."""

import ast
import doctest
import re
import runpy
import tempfile
import unittest
from pathlib import Path

from fastdeploy import reference
from fastdeploy.ops import gpu

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", read(page), re.M | re.S))


class Docs(unittest.TestCase):
    def test_blocks_marked_python_run(self):
        """A block marked `py` needs a download or a launch, and is left out."""
        for page in PAGES:
            # In a file, because Paddle traces a function from its source.
            with self.subTest(page=page.name), tempfile.TemporaryDirectory() as folder:
                script = Path(folder, "examples.py")
                script.write_text(code_of(page), encoding="utf-8")
                runpy.run_path(str(script), run_name="__main__")

    def test_no_example_would_repeat_its_draw_in_a_loop(self):
        for page in PAGES:
            for call in ast.walk(ast.parse(code_of(page))):
                if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("sample"):
                    names = {keyword.arg for keyword in call.keywords}
                    self.assertTrue("position" in names or "seed" not in names, page.name)

    def test_every_op_has_an_example_that_runs_on_it_and_on_its_reference(self):
        for name in filter(str.islower, gpu.__all__):
            self.assertIn(f"`{name}`", read(ROOT / "docs/ops.md"))
            for module in gpu, reference:
                with self.subTest(op=name, of=module.__name__):
                    text, names = getattr(gpu, name).__doc__, dict(vars(module))
                    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
                    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
                    self.assertEqual((failed, attempted > 0), (0, True))

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
                target = page.parent / path if path else page
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    self.assertTrue(target.exists())
                    if anchor:
                        headings = re.findall(r"(?m)^#+ (.*)$", read(target).lower())
                        slugs = [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
                        self.assertIn(anchor, slugs)
