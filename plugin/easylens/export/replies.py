"""A reply as the JSON values that `ask` prints."""

from dataclasses import asdict
from typing import Any

from easylens.asking import Reply
from easylens.asking.findings_section import format_findings_section
from easylens.export.records import ranked_records
from easylens.results.schema import build_change_records, build_slice_record


def build_reply_record(name: str, reply: Reply) -> dict[str, Any]:
    """Return the keys that docs/answers.md lists. `name` is the study's source, as the user gave it."""
    result, is_volume = reply.result, reply.result.study.is_volume
    changes = build_change_records(result)
    return {
        "image": name,
        "question": reply.question,
        "answer": reply.answer,
        "model_answer": reply.model_answer,
        "verdict": reply.verdict,
        "conflicts": list(map(asdict, reply.conflicts)),
        "unverified": reply.unverified,
        "truncated": reply.truncated,
        "thinking": reply.thinking,
        "findings_section": format_findings_section(result),
        "prompt_text": reply.prompt_text,
        "plain_answer": reply.plain_answer,
        "plain_conflicts": list(map(asdict, reply.plain_conflicts)),
        "bank_version": result.bank_version,
        "status": result.status,
        "slices": reply.shown if is_volume else None,
        "cued": [
            {
                "cue": finding.cue,
                "slice": finding.slice if is_volume else None,
                "box": finding.box,
                "position_mm": finding.position_mm,
            }
            for finding in reply.cued
        ],
        **ranked_records(result),
        "lesions": changes and [record.model_dump() for record in changes],
        "scans": [build_slice_record(result, index) for index in reply.shown],
    }
