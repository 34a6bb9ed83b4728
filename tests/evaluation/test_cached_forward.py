"""The cached forward pass, the answer readout and the oracle ablation, against the lens."""

from collections import Counter

import pytest
import torch

from easylens import Lens
from easylens.asking import prompt
from easylens.bank.bank import Bank
from easylens.detection.image.base import ImageTokens
from easylens.loading import ModelSource
from easylens_evaluation.answering import answer_question
from easylens_evaluation.arms import build_ablation_arms, pinned
from easylens_evaluation.cached_forward import CachedForward, substitute_features
from easylens_evaluation.questions import YES_NO, Question
from easylens_evaluation.true_masks import build_oracle_decision
from easylens_indexer.cases import LabeledImage
from spots import spot_image

IMAGE, MASK = spot_image(7, spots=[(0.28, 0.72)])


@pytest.fixture(autouse=True)
def disabled_gradients():
    with torch.no_grad():
        yield


class ModelFixture:
    def __init__(self, bank):
        with Bank.open(bank) as open_bank:
            self.arm = pinned(open_bank, None, "report", {})
        source = ModelSource(self.arm.recipe.model, "cpu", "float32")
        self.model, self.backbone = source.load(), source.backbone
        self.inputs = prompt(self.backbone.processor, [IMAGE], "Is there a spot?")
        self.forward_pass = CachedForward(self.model, self.backbone, self.backbone.prepare(IMAGE), range(6))

    def run_step(self, arm):
        image = ImageTokens(self.forward_pass.tokens, self.forward_pass.grid, arm.settings, 1)
        return arm.steps.get_step(self.model.device).run([image])[0]


@pytest.mark.parametrize(
    ("family", "method", "distinct_feature_count"),
    [("idefics3", "contrast", 5), ("idefics3", "paper", 2), ("qwen3_vl", "contrast", 5)],
)
def test_cached_forward_gives_same_logits_as_lens(tiny_bank, family, method, distinct_feature_count):
    fixture = ModelFixture(tiny_bank(family, method))
    model, forward_pass, feature_digests = fixture.model, fixture.forward_pass, set()
    with substitute_features(fixture.model, fixture.backbone, forward_pass.plain_features):
        plain_logits = model(**fixture.inputs).logits
    assert torch.equal(plain_logits, model(**fixture.inputs).logits)
    with Lens.open(tiny_bank(family, method), lookup="cached") as lens:
        for arm in [fixture.arm, *build_ablation_arms(fixture.arm, ["no-cue", "no-rewrite", "place", "strength=0"])]:
            features = forward_pass.compute_features(arm, fixture.run_step(arm))
            with substitute_features(fixture.model, fixture.backbone, features):
                logits = model(**fixture.inputs).logits
            with lens.using(**arm.settings.model_dump()).apply(model, fixture.backbone.processor):
                assert torch.equal(logits, model(**fixture.inputs).logits), arm.name
            feature_digests.add(forward_pass.hash_features(features))
    assert (
        len(feature_digests) == distinct_feature_count
        and forward_pass.hash_features(forward_pass.plain_features) in feature_digests
    )


def test_cached_forward_reruns_blocks_only_for_new_rewrite(tiny_bank):
    fixture, calls = ModelFixture(tiny_bank()), Counter()
    for index, block in enumerate(fixture.backbone.blocks(fixture.model)):
        block.mlp.register_forward_hook(lambda *_, index=index: calls.update([index]))
    for arm in [fixture.arm, *build_ablation_arms(fixture.arm, ["no-cue", "no-rewrite", "place"])]:
        with substitute_features(
            fixture.model, fixture.backbone, fixture.forward_pass.compute_features(arm, fixture.run_step(arm))
        ):
            fixture.model(**fixture.inputs)
    assert calls == dict.fromkeys(range(2, 6), 1)


@pytest.mark.parametrize(("word", "reply"), [(" yes", 0), ("no", 1)])
def test_answer_question_picks_most_probable_reply_in_any_spelling(tiny_bank, word, reply):
    fixture = ModelFixture(tiny_bank())
    logit_bias = torch.zeros(fixture.model.lm_head.out_features).index_fill(
        0, torch.tensor(fixture.backbone.encode(word)), 50
    )
    fixture.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + logit_bias)
    assert (
        answer_question(fixture.model, fixture.backbone, Question("presence", None, "", replies=YES_NO), fixture.inputs)
        == reply
    )


def test_build_oracle_decision_overrides_bank(tiny_bank):
    fixture = ModelFixture(tiny_bank())
    scan = fixture.run_step(fixture.arm).scan
    _, oracle_mask = spot_image(7, spots=[(0.78, 0.22)])
    decision = build_oracle_decision(
        fixture.arm, scan, LabeledImage(0, IMAGE, {"": oracle_mask}, None, None, None), (0, 0, 1, 1)
    )
    (finding,), (seeds,) = decision.scan.findings, decision.seeds
    assert (finding.name, finding.centre) == ("bright spot", (12.5 / 16, 3.5 / 16))
    assert 3 * 16 + 12 in seeds.patch_indices and seeds.confidence.sum() == len(seeds.patch_indices) <= 9
    lesion_free_decision = build_oracle_decision(
        fixture.arm, scan, LabeledImage(0, IMAGE, {}, None, None, None), (0, 0, 1, 1)
    )
    assert scan.flagged and not lesion_free_decision.scan.flagged and not lesion_free_decision.seeds
