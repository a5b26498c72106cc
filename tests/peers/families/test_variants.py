"""The checks of test_every_family.py, on each type's further cases."""

import pytest

from judges import families, family_models
from test_every_family import TestCase  # noqa: F401


@pytest.fixture(scope="module", params=families.variants(), ids=str)
def built(request, tmp_path_factory):
    return family_models.build(request.param, tmp_path_factory.mktemp(request.param.name))
