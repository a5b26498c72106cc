"""The checks of every family, on each type's further cases."""

import pytest

from judges import families, family_models
from test_every_family import TestCase  # noqa: F401
from test_every_family_in_torch import TestInTorch  # noqa: F401


@pytest.fixture(scope="module", params=families.variants(), ids=str)
def built(request, tmp_path_factory):
    return family_models.build(request.param, tmp_path_factory.mktemp(request.param.name))
