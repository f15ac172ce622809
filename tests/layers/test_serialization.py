"""Networks as JSON descriptions."""

import widthwise as ww
from tests.helpers import parametrize_reference


@parametrize_reference("kernels")
def test_descriptions_round_trip(case):
    net = ww.from_description(case["layers"])
    assert ww.from_description(ww.describe(net)) == net
