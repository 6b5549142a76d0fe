"""The export of each architecture and each of PEFT's methods, against its own save_pretrained()."""

import huggingface_hub
import pytest

from ages import find
from architectures import DIFFUSERS, PEFT_METHODS, TRANSFORMERS, tiny_adapted, tiny_transformer
from exports import assert_same_folder, save
from ranks import report
from training import seeded
from variants import sampling

pytestmark = pytest.mark.filterwarnings("ignore")

# One for each kind of conversion: experts, transposed experts, renamed towers, a renamed head.
UNUSUAL = [
    "MixtralForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",
    "LlavaForConditionalGeneration",
    "GPTNeoXForCausalLM",
    "WhisperForConditionalGeneration",
]
UNUSUAL = [name for name in UNUSUAL if find(f"transformers:{name}")]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some default configs name a backbone on the Hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def compare(make, is_required=False):
    try:
        model = seeded(make)
        model.save_pretrained("stock")
    except Exception as error:
        if is_required:
            raise
        pytest.skip(f"no tiny form saves without Shardkeep: {error!r:.100}")
    save(model=seeded(make))
    assert report("export", "saved", "out")["warnings"] == []
    assert_same_folder("out", "stock")


@pytest.mark.parametrize("name", sampling(TRANSFORMERS, 15, *UNUSUAL))
def test_an_architecture_of_transformers(name):
    compare(lambda: tiny_transformer(name), name in UNUSUAL)


@pytest.mark.parametrize("name", sampling(DIFFUSERS, 3))
def test_an_architecture_of_diffusers(name):
    compare(DIFFUSERS[name], True)


@pytest.mark.parametrize("method", sampling(PEFT_METHODS, 6, "P_TUNING", "VBLORA"))
def test_a_method_of_peft(method):
    compare(lambda: tiny_adapted(method), method in ("P_TUNING", "VBLORA"))
