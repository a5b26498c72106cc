"""The bridge of the last TransformerLens 3."""

import reloom.lens
from judges.lens_bridge import BridgeChecks


class TestBridge3(BridgeChecks):
    load = reloom.lens.load
