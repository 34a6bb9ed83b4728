"""Text overlap between generated and reference reports. Every score is in [0, 1]."""

from collections.abc import Hashable, Sequence

import numpy as np
from nltk.tokenize import wordpunct_tokenize
from nltk.translate.meteor_score import single_meteor_score
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU

from easylens_evaluation.metrics.intervals import Estimate, estimate_mean, estimate_pooled_statistic


class _EmptyWordNet:
    """Replaces WordNet, which needs a download. METEOR then matches only exact words and stems."""

    def synsets(self, word: str) -> list[object]:
        return []


def compute_text_scores(
    reports: Sequence[str], references: Sequence[str], patients: Sequence[Hashable]
) -> dict[str, Estimate | None]:
    """Return BLEU-1, BLEU-4, METEOR and ROUGE-L by JSON key."""
    pairs = list(zip(reports, references, strict=True))
    rouge_scorer = RougeScorer(["rougeL"], use_stemmer=True)
    rouge_scores = [rouge_scorer.score(reference, report)["rougeL"].fmeasure for report, reference in pairs]
    meteor_scores = [
        single_meteor_score(wordpunct_tokenize(reference), wordpunct_tokenize(report), wordnet=_EmptyWordNet())
        for report, reference in pairs
    ]
    return {
        "bleu_1": _estimate_bleu(pairs, patients, 1),
        "bleu_4": _estimate_bleu(pairs, patients, 4),
        "meteor": estimate_mean(meteor_scores, patients),
        "rouge_l": estimate_mean(rouge_scores, patients),
    }


def _estimate_bleu(pairs: Sequence[tuple[str, str]], patients: Sequence[Hashable], max_order: int) -> Estimate:
    """Return the unsmoothed corpus BLEU of (report, reference) `pairs`, over n-grams up to `max_order`."""
    metric = BLEU(lowercase=True, max_ngram_order=max_order)
    scores = [metric.corpus_score([report], [[reference]]) for report, reference in pairs]
    rows = np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scores])

    def compute_bleu(sums: np.ndarray) -> float:
        *ngram_counts, report_length, reference_length = map(int, sums)
        match_counts, total_counts = ngram_counts[:max_order], ngram_counts[max_order:]
        bleu = BLEU.compute_bleu(match_counts, total_counts, report_length, reference_length, max_ngram_order=max_order)
        return bleu.score / 100

    return estimate_pooled_statistic(rows, patients, compute_bleu)
