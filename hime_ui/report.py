"""A run's report: one HTML file that needs no network."""

from pathlib import Path

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from hime_core.common.files import write_text
from hime_core.evaluation.manifest import run_photos
from hime_core.evaluation.results import Results
from hime_ui import result_charts as charts
from hime_ui.markup import environment, thumbnail

ILLUSTRATED = 24  # fixed photos, and broken ones, that an arm shows as pictures; the rest are text only


def render_report(results: Results, folder: Path | None) -> str:
    """With the folder of its run, it has pictures."""
    shown = {
        image_id
        for arm in results.arms
        for outcome in ("fixed", "broken")
        for image_id in [photo.image_id for photo in arm.changed if photo.outcome == outcome][:ILLUSTRATED]
    }
    return environment.get_template("report.jinja").render(
        results=results,
        charts=_drawn(charts.tradeoff_chart(results), charts.grid_chart(results), charts.mme_chart(results)),
        sections=[
            (arm, _drawn(charts.invented_chart(results, arm), charts.lost_chart(arm)))
            for arm in results.arms[1:] or results.arms
        ],
        thumbnails={key: thumbnail(photo) for key, photo in run_photos(folder, shown).items()} if folder else {},
        illustrated=ILLUSTRATED,
        plotly_js=Markup(get_plotlyjs()),
    )


def is_report(path: Path) -> bool:
    """Whether a file is a report that we wrote, which a newer one may replace."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return "· HIME Studio</title>".encode() in file.read(2048)


def write_run_report(results: Results, folder: Path) -> Path:
    write_text(folder / "report.html", render_report(results, folder))
    return folder / "report.html"


def _drawn(*figures: go.Figure | None) -> list[Markup]:
    options = {"full_html": False, "include_plotlyjs": False, "config": {"displayModeBar": False}}
    return [Markup(figure.to_html(**options)) for figure in figures if figure is not None]
