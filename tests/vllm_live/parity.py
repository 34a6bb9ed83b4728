"""The transformers path's results for a prompt, as the reference for a server's answers."""

import json
from operator import itemgetter

import pytest
import torch

from easylens import Lens
from easylens.asking import prompt
from easylens.loading import ModelSource
from easylens.results.schema import build_image_record
from servers import QUESTION
from spots import spot_image

LOGPROB_TOLERANCE = 2e-4  # between the two libraries' logprobs, in float32


class Reference:
    def __init__(self, bank, dtype="float32"):
        self.lens = Lens.open(bank, lookup="cached")
        source = ModelSource(self.lens.description.recipe.model, "cpu", dtype)
        self.model, self.backbone, self.processor = source.load(), source.backbone, source.backbone.processor

    @torch.no_grad()
    def ask_question(self, *images, tiles=True, **settings):
        """Return the first token's top 10 logprobs, and the scans as JSON values."""
        inputs = prompt(self.processor, images, QUESTION, tiles=tiles)
        if "token_type_ids" in inputs:  # Gemma's image tokens attend to each other, but not in vLLM's CPU engine
            inputs["token_type_ids"].zero_()
        with self.lens.using(**settings).apply(self.model, self.processor) as run:
            logits = self.model(**inputs).logits
        scans = json.loads(json.dumps([build_image_record(scan) for scan in run.scans]))
        return logits[0, -1].float().log_softmax(0).topk(10).values.tolist(), scans


def extract_regions(scans):
    """Return each image's status, with the name, box, peak and cue of each of its findings."""
    get_fields = itemgetter("name", "box", "peak", "cue")
    return [(scan["status"], [get_fields(finding) for finding in scan["findings"]]) for scan in scans]


def get_first_token_logprobs(answer):
    return [logprob for _, logprob in answer.logprobs[0]]


def check_server_matches_library(server, reference):
    """Assert that a tiny model's server makes the same edits as the library, and no others."""
    spot, healthy = spot_image(900, spots=[(0.3, 0.7)])[0], spot_image(901)[0]
    wide = spot_image(902, (144, 96), [(0.6, 0.3)])[0]
    plain_logprobs = get_first_token_logprobs(server.ask_question(spot, enabled=False))
    expected_logprobs, _ = reference.ask_question(spot, strength=0)
    assert plain_logprobs == pytest.approx(expected_logprobs, abs=LOGPROB_TOLERANCE), "The plain models differ."
    served_logprobs = []
    for images, options in [((spot,), {}), ((spot,), {"cue": False}), ((healthy, wide, spot), {"preset": "count"})]:
        answer = server.ask_question(*images, **options)
        expected_logprobs, scans = reference.ask_question(*images, **options)
        assert answer.statuses[-1] == "flagged"
        assert extract_regions(answer.report["images"]) == extract_regions(scans)
        for served_scan, scan in zip(answer.report["images"], scans, strict=True):
            assert served_scan["score"] == pytest.approx(scan["score"], abs=0.01)
            assert (served_scan["edited_patches"], served_scan["unseen"]) == (scan["edited_patches"], scan["unseen"])
        assert get_first_token_logprobs(answer) == pytest.approx(expected_logprobs, abs=LOGPROB_TOLERANCE)
        served_logprobs.append(get_first_token_logprobs(answer))

    cued_logprobs, rewritten_logprobs, _ = served_logprobs
    assert cued_logprobs != pytest.approx(rewritten_logprobs, abs=LOGPROB_TOLERANCE)
    assert rewritten_logprobs != pytest.approx(plain_logprobs, abs=LOGPROB_TOLERANCE)

    lens_answer = server.ask_question(healthy, max_tokens=3, uncached=True)
    plain_answer = server.ask_question(healthy, max_tokens=3, uncached=True, enabled=False)
    assert lens_answer.statuses != ["flagged"]
    assert lens_answer.logprobs == plain_answer.logprobs
