"""How far logits are from the reference's. The verify stage reads this without torch."""

import numpy as np

from edgemake.graph.spec import Floats


def relative_errors(got: Floats, expected: Floats) -> Floats:
    """For each position, the error's size against the logits' spread. A shift is no error."""
    errors: Floats = (got - expected).std(-1) / np.maximum(expected.std(-1), 1e-20)
    return errors
