"""attach is right or refuses, for every decoder type, and the docs' table says which."""

import pytest
import sweep
import transformers

DOCUMENTED = sweep.documented()


@pytest.mark.parametrize("model_type", sweep.MODEL_TYPES)
def test_a_model_matches_its_own_attention_or_is_refused(daemon, model_type):
    outcome = sweep.outcome(model_type, daemon)
    if outcome == sweep.UNTESTED:
        pytest.skip(outcome)
    # Whether a model can be built at all depends on which other packages are installed.
    is_comparable = f"transformers {transformers.__version__}:" in sweep.PAGE.read_text()
    if is_comparable and DOCUMENTED.get(model_type) != sweep.UNTESTED:
        assert outcome == DOCUMENTED.get(model_type), "tests/models/sweep.py rewrites the table"
