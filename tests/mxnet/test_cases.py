"""Run the cases in ../shared/cases, in a checkout that has that folder beside it."""

import inspect
import runpy

import pytest
from places import SHARED

FOLDER = SHARED / "cases"


def _cases():
    for path in sorted(FOLDER.glob("test_*.py")):
        for name, case in runpy.run_path(str(path)).items():
            if name.startswith("test_"):
                marks = [
                    getattr(pytest.mark, m.name)(*m.args, **m.kwargs)
                    for m in getattr(case, "pytestmark", ())
                ]
                yield pytest.param(case, id=name.removeprefix("test_"), marks=marks)


ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="there is no ../shared/cases folder"))


@pytest.mark.parametrize("case", list(_cases()) or [ABSENT])
def test_case(case, request):
    case(*map(request.getfixturevalue, inspect.signature(case).parameters))
