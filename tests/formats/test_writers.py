import numpy as np
import pytest

from folder_edits import matrices
from qserve import LLM
from qserve_core import installed_plugins

CONFIG = {
    "vocab_size": 300, "hidden_size": 128, "intermediate_size": 480, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True,
}  # fmt: skip
WRITERS = {
    (name, variant): writer
    for name in ("fp16", "gptq", "exl2", "awq")
    for variant, writer in installed_plugins().plugin(name).call("qserve_random_writers").items()
}


@pytest.mark.parametrize(("name", "variant"), WRITERS)
def test_a_random_checkpoint_serves_text(name, variant, tmp_path):
    path = WRITERS[name, variant](CONFIG, tmp_path)
    for weight in matrices(path).values():
        assert 0.4 < weight.std() * weight.shape[1] ** 0.5 < 2
        assert abs(weight.mean()) < 0.05 * weight.std()
    with LLM(path, quant=name, backend="torch", dtype="float16", device="cpu") as llm:
        assert np.isfinite(llm.logits([5, 6, 7]).numpy()).all()
        assert len(llm.generate("héllo", max_tokens=3, ignore_eos=True)[0].token_ids) == 3
