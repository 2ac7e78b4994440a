"""Summarises whether a run has converged, with the reasons as sentences."""

from typing import Any, Literal, NamedTuple

from raysample.progress import has_scheduled_method


class ConvergenceSummary(NamedTuple):
    tone: Literal["good", "open", "bad"]
    headline: str
    reasons: list[str]


def _format_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _describe_error(status: dict[str, Any]) -> list[str]:
    error, target = status["error"], status["stop"]["error"]
    if error is None:
        return []
    if not target:
        return [f"The standard error is {error:.3g}, and the run has no target for it."]
    return [f"The standard error is {error:.3g}, {'within' if error <= target else 'above'} the target of {target:g}."]


def _describe_schedule(status: dict[str, Any]) -> list[str]:
    """Describe the current result of an annealing or hebbian run."""
    metrics = status["measures"]
    if "lesson" in metrics:
        overlaps = f"{metrics['overlap']:.3f} on average, and {metrics['lowest_overlap']:.3f} at the lowest"
        return [f"The overlap with the patterns is {overlaps}."]
    if "best_share" not in metrics:
        return [f"The lowest energy so far is {metrics['lowest_energy']:.6g}."]
    return [
        f"The lowest energy is {metrics['lowest_energy']:.9g}.",
        f"{metrics['best_share']:.1%} of the walkers ended in the best basin.",
        "The more walkers end at this energy, the likelier it is the ground state, but annealing cannot prove that.",
    ]


def _suggest_resume(status: dict[str, Any]) -> list[str]:
    rules = status["stop"]
    for rule, consumed in ("seconds", status["sampling_seconds"]), ("steps", status["steps"]):
        if rules.get(rule) and consumed >= rules[rule]:
            return [f"To continue, give raysample resume a larger budget, e.g. --set stop.{rule}={4 * rules[rule]:g}."]
    return ["The command raysample resume continues this run."] if status["state"] == "stopped" else []


def summarize_convergence(status: dict[str, Any]) -> ConvergenceSummary:
    state, failures, target = status["state"], status["doubts"], status["stop"]["error"]
    details = (_describe_schedule(status) if has_scheduled_method(status) else _describe_error(status)) + list(
        map(_format_sentence, failures)
    )
    if "drift" in status["measures"]:  # the convergence checks have run
        details.append(
            "While a convergence check fails, the error bars may be too small."
            if failures
            else "All convergence checks passed: the walkers have mixed, and the early and the late samples agree."
        )
    if state == "running":
        return ConvergenceSummary("open", "Still running", details)
    if state in ("failed", "lost"):
        cause = _format_sentence(status["message"] or "its driver died without a word")
        return ConvergenceSummary("bad", state.capitalize(), [cause, "This shows its last checkpoint.", *details])
    reasons = [*details, f"It ended: {status['message']}."]
    if state == "converged":
        return ConvergenceSummary("good", "Converged", reasons)
    if failures or (target and status["error"] is not None):
        return ConvergenceSummary("bad", "Not converged", reasons + _suggest_resume(status))
    if "best_share" in status["measures"]:
        return ConvergenceSummary("good", "Cooled to the end", reasons)
    if status["error"] is None:
        return ConvergenceSummary("open", "Finished" if state == "budget" else "Stopped", reasons)
    return ConvergenceSummary("good", "Ended, and passed its checks", reasons)
