"""Run the cases in ../shared/cases, in a checkout that has that folder beside it."""

import runpy
from pathlib import Path

import pytest

import ndengine as mx

FOLDER = Path(__file__).parents[2] / "shared" / "cases"
#: What a case needs, if its name has the word. It is skipped for as long as `nd` lacks that.
NEEDS = {"csr": "sparse", "lazy_update": "sparse", "save_and_load": "save"}


def _cases():
    for path in sorted(FOLDER.glob("test_*.py")):
        for name, case in runpy.run_path(str(path)).items():
            if name.startswith("test_"):
                missing = [x for word, x in NEEDS.items() if word in name and not hasattr(mx.nd, x)]
                marks = [pytest.mark.skip(reason=f"nd.{x} does not exist yet") for x in missing]
                marks += [
                    getattr(pytest.mark, m.name)(*m.args, **m.kwargs)
                    for m in getattr(case, "pytestmark", ())
                ]
                yield pytest.param(case, id=name.removeprefix("test_"), marks=marks)


ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="there is no ../shared/cases folder"))


@pytest.mark.parametrize("case", list(_cases()) or [ABSENT])
def test_case(case):
    case()
