"""`make docs` runs this with RELOOM_WRITE_DOCS set, which writes the table."""

import os
from pathlib import Path

from judges import families

PAGE = Path(__file__).resolve().parents[2] / "docs/families.md"
HEAD = "| Family | Megatron-Bridge | vLLM | NeMo Automodel |\n|---|---|---|---|\n"


def in_bridge(cases):
    built = [case for case in cases if not case.megatron_refusal and not case.cannot_build]
    if not built:
        return cases[0].cannot_build or "No: it has no Megatron layout"
    judged = "Tensors" if all(case.cannot_run for case in built) else "Logits and tensors"
    mapped = any(not case.bridge_refusal for case in built)
    return judged + (", against its own import" if mapped else ", from `run_config.yaml`")


def in_peer(cases, field, judged):
    reasons = [getattr(case, field) for case in cases]
    return f"No: {reasons[0]}" if all(reasons) else judged


def row_of(model_type):
    cases = [case for case in families.all_cases() if case.model_type == model_type]
    cells = [
        f"`{model_type}`",
        in_bridge(cases),
        in_peer(cases, "not_in_vllm", "Serves and updates"),
        in_peer(cases, "not_in_automodel", "Loads and saves"),
    ]
    return f"| {' | '.join(cells)} |\n"


def test_the_table_of_judges_follows_the_cases():
    table = HEAD + "".join(sorted(row_of(case.model_type) for case in families.first_cases()))
    text = PAGE.read_text()
    start = text.index(HEAD)
    end = text.index("\n\n", start) + 1
    if os.environ.get("RELOOM_WRITE_DOCS"):
        PAGE.write_text(text[:start] + table + text[end:])
    else:
        assert text[start:end] == table, "run `make docs`"
