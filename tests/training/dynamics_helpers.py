"""Networks and inputs for the tests of gradient flow and of finite training."""

import widthwise as ww
from tests.helpers import draw_normal

DROPOUT_NET = ww.Sequential(
    ww.Dense(weight_var=2.0, bias_var=0.1), ww.ReLU(), ww.Dropout(0.3), ww.Dense()
)
# The longest test sequence is longer than any training sequence.
SEQUENCES, TEST_SEQUENCES = (
    ww.Inputs.from_sequences([draw_normal(k, 2, seed=seed + k * i) for i, k in enumerate(lengths)])
    for seed, lengths in ((0, (1, 2, 3, 3, 2, 1)), (20, (1, 4, 2)))
)
