"""The page of `inspect --report`."""

from collections.abc import Mapping
from typing import Any

from rollbeam.io.profiling import Profile
from rollbeam.report.inspection import endings_text, origin_lines
from rollbeam.report.pages.distributions import action_panels, quantity_panel
from rollbeam.report.pages.frames import galleries
from rollbeam.report.pages.rendering import render

_MOST_ROWS = 200


def inspection_page(found: Mapping[str, Any], profile: Profile, where: str | None) -> str:
    """The HTML page for `found`, which is the JSON of `inspect`."""
    lengths, returns = profile.episodes.whole()
    actions = None if profile.actions is None else profile.actions.steps
    panels, components = ([], 0) if actions is None else action_panels(actions)
    shown, images = ([], 0) if profile.frames.steps is None else galleries(profile.frames.steps)
    sizes = profile.stored_bytes or profile.decoded_bytes
    return render(
        "inspection.html",
        found=found,
        where=where,
        most_rows=_MOST_ROWS,
        endings=endings_text(found),
        origins=list(origin_lines(found)),
        sampled_episodes=len(profile.episodes),
        whole_episodes=len(lengths),
        returns=quantity_panel("Return", returns, "Sum of an episode's rewards", "Episodes"),
        lengths=quantity_panel("Length", lengths, "Steps in an episode", "Episodes"),
        sampled_actions=0 if actions is None else len(actions),
        known_actions=0 if profile.actions is None else profile.actions.seen,
        actions=panels,
        components=components,
        galleries=shown,
        images=images,
        stored=bool(profile.stored_bytes),
        sizes=sizes.most_common(),
        total_size=sizes.total(),
    )
