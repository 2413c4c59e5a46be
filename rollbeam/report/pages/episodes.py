"""The page of a batch of episodes in memory, which a notebook shows."""

from rollbeam.episodes.batch import Episodes
from rollbeam.report.listing import EpisodeSample
from rollbeam.report.pages.player import player
from rollbeam.report.pages.rendering import render

# A notebook saves each cell's output, so this is less than a report's.
_SNAPSHOT_BYTES = 4_000_000


def episodes_page(batch: Episodes) -> str:
    sample = EpisodeSample(len(batch))
    sample.add(batch)
    shown = player(sample.listed(1), batch.schema, lambda: [batch], _SNAPSHOT_BYTES)
    return render("episodes.html", player=shown, episodes=len(sample))
