"""The `evaluate` and `tune` commands."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from easylens.bank.bank import Bank
from easylens.bank.schema import Version
from easylens_cli import loaders, options, output
from easylens_reports.evaluation_tables import Metrics, build_tables, format_introduction
from easylens_reports.formatting import format_count

if TYPE_CHECKING:
    from easylens.loading import ModelSource
    from easylens_evaluation.arms import Arm
    from easylens_evaluation.tuning import Tuning
    from easylens_indexer.cases import Case

TOP_POINT_COUNT = 5  # operating points that `tune` prints

Banks = Annotated[
    list[str] | None,
    Option("--bank", metavar="BANK[@N]", help="A bank, or its version N. May be repeated. By default, $EASYLENS_BANK."),
]
Tasks = Annotated[
    list[str] | None,
    Option(
        "--tasks",
        metavar="NAME,...",
        help="Any of bank, studies, presence, count, select, probe, report, unrelated and agreement. "
        "By default, all but the last two.",
    ),
]
Ablate = Annotated[
    list[str] | None,
    Option(
        "--ablate",
        metavar="NAME,...",
        help="Ablations to run: true-masks, no-morphology, no-residual, token-budget, no-cue, no-rewrite, place, all, "
        "or any SETTING=VALUE. Join with + to combine.",
    ),
]
Sample = Annotated[int | None, Option("--sample", metavar="N", min=1, help="Use a fixed sample of N cases.")]
JournalPath = Annotated[
    Path | None,
    Option("--journal", metavar="FILE", help="Cache per-image results here. The file is patient data."),
]
Task = Annotated[str, Option("--task", metavar="NAME", help="One of presence, count, select, probe and report.")]
Grid = Annotated[
    list[str] | None,
    Option("--grid", metavar="NAME=A,B", help="The values to try for strength, token_budget, seeds or supports."),
]


def evaluate_banks(
    cases: options.Cases,
    bank: Banks = None,
    tasks: Tasks = None,
    ablate: Ablate = None,
    sample: Sample = None,
    finding: options.Finding = None,
    window: options.Window = None,
    as_json: options.Json = False,
    report: options.Report = None,
    journal: JournalPath = None,
    preset: options.Preset = "report",
    no_cue: options.NoCue = False,
    settings: options.SettingOverrides = None,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quantise: options.Quantise = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Evaluate banks against masks, with the plain model as baseline. An interrupted run resumes when repeated."""
    locations = bank or [location for location in [os.environ.get("EASYLENS_BANK")] if location]
    if not locations:
        raise BadParameter("Pass a bank, or set EASYLENS_BANK.", param_hint="--bank")
    overrides = options.parse_lens_settings(settings, no_cue)

    from easylens.journal import open_journal
    from easylens_evaluation import arms, evaluation, questions, records

    task_names = questions.check_tasks(_split_commas(tasks) if tasks else questions.DEFAULT_TASKS)
    bank_arms = []
    for location, version in dict.fromkeys(map(arms.parse_bank_reference, locations)):
        with Bank.open(location) as opened_bank:
            bank_arms.append(arms.pinned(opened_bank, version, preset, overrides))
    bank_arms = arms.disambiguate_names(bank_arms)
    ablations = [arm for bank_arm in bank_arms for arm in arms.build_ablation_arms(bank_arm, _split_commas(ablate))]
    validated_cases = _load_cases(cases, bank_arms, finding, window)
    recipe = bank_arms[0].recipe
    source = loaders.create_model_source(
        model or recipe.model, device, dtype, trust_remote_code, recipe=recipe, quantise=quantise
    )
    with open_journal(
        _build_journal_key(validated_cases, [*bank_arms, *ablations], source, [*task_names, str(sample)]),
        journal,
        [arm.snapshot.state for arm in bank_arms],
    ) as result_journal:
        with output.show_progress() as report_progress:
            result = evaluation.evaluate(
                validated_cases,
                bank_arms,
                source,
                tasks=task_names,
                ablations=ablations,
                sample=sample,
                journal=result_journal,
                progress=report_progress,
            )
        if as_json:
            output.print_json(records.convert_metrics_to_json(result.figures))
        else:
            _print_metrics(result.figures)
        if report:
            from easylens_reports.evaluation_page import write_evaluation

            write_evaluation(report, result, source.backbone.frame)
            output.print_notice(f"Wrote {report}.", None)


def tune_settings(
    cases: options.Cases,
    bank: options.Bank,
    task: Task = "presence",
    grid: Grid = None,
    sample: Sample = None,
    finding: options.Finding = None,
    window: options.Window = None,
    as_json: options.Json = False,
    journal: JournalPath = None,
    no_cue: options.NoCue = False,
    settings: options.SettingOverrides = None,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quantise: options.Quantise = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Search for a task's best operating point, and stage it as a new version if it improves on held-out patients."""
    overrides = options.parse_lens_settings(settings, no_cue)
    values = {name: _split_commas([text]) for name, text in options.parse_assignments(grid).items()}

    from easylens.journal import open_journal
    from easylens_evaluation import records, tuning

    preset = tuning.get_task_preset(task)
    with Bank.open(bank) as opened_bank:
        default_arm = tuning.build_default_arm(opened_bank, task, overrides)
        grid_arms = tuning.build_grid_arms(default_arm, values)
        validated_cases = _load_cases(cases, [default_arm], finding, window)
        recipe = default_arm.recipe
        source = loaders.create_model_source(
            model or recipe.model, device, dtype, trust_remote_code, recipe=recipe, quantise=quantise
        )
        with open_journal(
            _build_journal_key(validated_cases, grid_arms, source, ["tune", task, str(sample)]),
            journal,
            [default_arm.snapshot.state],
        ) as result_journal:
            with output.show_progress() as report_progress:
                result = tuning.tune(
                    validated_cases,
                    grid_arms,
                    source,
                    task=task,
                    sample=sample,
                    journal=result_journal,
                    progress=report_progress,
                )
            version = tuning.stage_tuned_version(opened_bank, default_arm.snapshot, result)
    outcome = records.build_tuning_record(result) | {"preset": preset, "staged_version": version and version.number}
    if as_json:
        output.print_json(outcome)
    else:
        _print_tuning(result, preset, version)
    if version and overrides:
        output.print_notice(
            f"The gain was measured with {', '.join(overrides)} overridden. "
            "Overrides are not staged: set them again at inference."
        )


def _split_commas(values: Sequence[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


def _build_journal_key(
    cases: Sequence[Case], arms: Sequence[Arm], source: ModelSource, tasks: Sequence[str]
) -> list[object]:
    """Return the key that distinguishes this run's journal from those of concurrent runs."""
    model = source.name, str(source.dtype), source.quantise
    return [[case.id for case in cases], [arm.identity for arm in arms], model, tasks]


def _load_cases(path: Path, bank_arms: Sequence[Arm], finding: str | None, window: str | None) -> list[Case]:
    for bank in bank_arms:
        window = bank.recipe.resolve_window(window)
    return loaders.load_cases(path, finding, window)


def _print_metrics(metrics: Metrics) -> None:
    output.print_text(format_introduction(metrics))
    for task, task_metrics in metrics["tasks"].items():
        for table in build_tables(task, task_metrics):
            output.print_text()
            output.print_table(*table)
    for note in metrics["notes"]:
        output.print_text(f"\nNote: {note}", "yellow")


def _print_tuning(tuning: Tuning, preset: str, version: Version | None) -> None:
    names = list(tuning.default)
    top_points = sorted(tuning.searched, key=lambda point: -point["score"].value)[:TOP_POINT_COUNT]
    output.print_table(
        [*names, "Score"],
        [[*point["settings"].values(), point["score"]] for point in top_points],
        f"The best of {format_count(len(tuning.searched), 'point')} for {tuning.task}, on the search half",
    )
    output.print_text()
    rows = [["default", *tuning.default.values(), tuning.default_score]]
    if tuning.best != tuning.default:
        rows.append(["best", *tuning.best.values(), tuning.best_score])
    output.print_table(["", *names, "Score"], rows, "On the held-out half")
    output.print_text()
    if version:
        output.print_text(
            f"The gain is {tuning.gain}. Staged version {version.number}, with the new point as its {preset} preset. "
            "Run `easylens promote` to make it current."
        )
    elif tuning.best == tuning.default:
        output.print_text("No operating point scored above the default. Nothing was staged.")
    else:
        output.print_text(
            f"The gain, {tuning.gain}, is not significantly above 0, so the default is kept. Nothing was staged."
        )
    for note in tuning.notes:
        output.print_text(f"Note: {note}", "yellow")
