"""The task's entry point: scan each study, and ask the model about the flagged findings."""

from collections.abc import Callable, Sequence
from typing import Any

from easylens.backbones.encoder import Encoder
from easylens.errors import InputError
from easylens.journal import Journal
from easylens.progress import Progress
from easylens.studies import scan_study
from easylens.user_cache import compute_cache_key
from easylens_evaluation.agreement.answering import UNDICTATED_ARM, answer_trial
from easylens_evaluation.agreement.scoring import Outcome, compute_agreement_metrics, score_answers
from easylens_evaluation.agreement.trials import MAX_SINGLE_FINDING_COUNT, PHRASINGS, generate_trials
from easylens_evaluation.arms import Arm
from easylens_evaluation.images import get_patient_key
from easylens_indexer.cases import Case


def check_gated_bank_present(banks: Sequence[Arm]) -> None:
    """Raise `InputError` if no bank has a threshold, since the task asks about flagged findings."""
    if not any(bank.is_thresholded for bank in banks):
        raise InputError("The task `agreement` needs findings, and a `paper` bank flags none. Add another --bank.")


def evaluate_agreement(
    cases: Sequence[Case],
    banks: Sequence[Arm],
    load_encoder: Callable[[], Encoder],
    model_key: str,
    journal: Journal,
    progress: Progress,
) -> dict[str, Any]:
    """Return the agreement metrics of each thresholded bank. `paper` banks are additional arms of each.

    `load_encoder` loads the whole model. It is called only for the cases that `journal` lacks.
    """
    paper_banks = [bank for bank in banks if not bank.is_thresholded]
    thresholded_banks = [bank for bank in banks if bank.is_thresholded]
    metrics_by_bank = {}
    for bank in thresholded_banks:
        arm_identities = [(arm.name, arm.identity) for arm in (bank, *paper_banks)]
        outcomes = []
        for case_index, case in enumerate(cases):
            progress("Asking about studies", case_index, len(cases))
            key = compute_cache_key(model_key, case.id, case_index, arm_identities, PHRASINGS, UNDICTATED_ARM)
            if key not in journal:
                journal.update({key: _evaluate_case(case, case_index, bank, paper_banks, load_encoder())})
            outcomes += [(get_patient_key(case), Outcome(*values)) for values in journal[key]]
        progress("Asking about studies", len(cases), len(cases))
        metrics_by_bank[bank.name] = compute_agreement_metrics(outcomes)
    return {"banks": metrics_by_bank}


def _evaluate_case(
    case: Case, case_index: int, bank: Arm, paper_banks: Sequence[Arm], encoder: Encoder
) -> list[Outcome]:
    scan = scan_study(bank.lens, case.load()[0], encoder)
    outcomes = []
    for trial in generate_trials(scan, slice_count_offset=case_index * (MAX_SINGLE_FINDING_COUNT - 1)):
        outcomes += score_answers(trial, answer_trial(trial, encoder, bank, paper_banks))
    return outcomes
