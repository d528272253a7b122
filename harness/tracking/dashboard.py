"""A ready-made W&B workspace for the names in `harness.tracking.names`."""

import os
from typing import Any

from harness.errors import InputError, RunError
from harness.spec.blocks.criteria import SOCIAL_MEASURES
from harness.tracking.names import ENV_STEPS

# By section and title: a metric's name, or with a `^`, a pattern for several.
PANELS = {
    "Returns": {
        "Return per capita": "returns/per_capita",
        "Return by policy": "^returns/policy/",
        "Shaped return per capita": "returns/shaped_per_capita",
        "Evaluation": "^evaluation/",
        "Elo": "^elo/",
        "Lesson": "^lesson/",
    },
    "Behaviour": {
        "Events per capita": "^behaviour/",
        **{name.capitalize(): f"social/{name}" for name in SOCIAL_MEASURES},
        "Episode length": "progress/episode_length",
    },
    "Learning": {
        "Policy loss": "^learning/policy_loss/",
        "Value loss": "^learning/value_loss/",
        "Entropy": "^learning/entropy/",
        "KL divergence": "^learning/kl/",
        "Explained variance": "^learning/explained_variance/",
        "Learning rate": "^schedules/learning_rate/",
    },
    "Speed": {
        "Env steps a second": "speed/env_steps_per_second",
        "Agent steps a second": "speed/agent_steps_per_second",
        "Milliseconds an env step": "^ms_per_env_step/",
        "Restarts": "progress/restarts",
    },
}
# The keys of the summary that are compared by substrate, by title.
SUITE = {
    "Score, each scenario capped at 1": "final/capped_substrate_score",
    "Score": "final/substrate_score",
    "Final return per capita": "final/return_per_capita",
    "Env steps a second": "final/env_steps_per_second",
}


def build_workspace(entity: str, project: str, name: str) -> Any:
    """Return an unsaved `wandb_workspaces` workspace with `PANELS`, a suite's and scaling's."""
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as panels

    def plot(title: str, metric: str) -> Any:
        chosen = {"metric_regex": metric} if metric.startswith("^") else {"y": [metric]}
        return panels.LinePlot(title=title, x=ENV_STEPS, **chosen)

    sections = [
        workspaces.Section(
            name=section, panels=[plot(*each) for each in metrics.items()], is_open=True
        )
        for section, metrics in PANELS.items()
    ]
    substrate = panels.Config("env.substrate")
    suite = [
        panels.BarPlot(
            title=title,
            metrics=[key],
            groupby=substrate,
            max_runs_to_show=1000,
            max_bars_to_show=49,
        )
        for title, key in SUITE.items()
    ]
    speed = panels.SummaryMetric("final/env_steps_per_second")
    scaling = [
        panels.ScatterPlot(title="Speed by workers", x=panels.SummaryMetric("workers"), y=speed),
        panels.ScatterPlot(
            title="Return by speed", x=speed, y=panels.SummaryMetric("final/return_per_capita")
        ),
        panels.LinePlot(
            title="Return by training time", x="progress/seconds", y=["returns/per_capita"]
        ),
    ]
    sections += [
        workspaces.Section(name="Suite", panels=suite),
        workspaces.Section(name="Scaling", panels=scaling),
    ]
    settings = workspaces.WorkspaceSettings(x_axis=ENV_STEPS)
    return workspaces.Workspace(entity, project, name=name, sections=sections, settings=settings)


def create_dashboard(entity: str | None, project: str, name: str) -> str:
    """Save the workspace on W&B's server, and return its URL."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    from harness.tracking.connecting import why_offline

    if reason := why_offline():
        raise InputError(f"A dashboard is made on W&B's server, but {reason}.")
    try:
        entity = entity or wandb.Api().default_entity
        return str(build_workspace(str(entity), project, name).save().url)
    except Exception as error:
        raise RunError(
            f"W&B did not save the dashboard: {' '.join(str(error).split())[:300].rstrip('.')}. "
            "Check --entity, and that a run has been logged to --project."
        ) from None
