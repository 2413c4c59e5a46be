"""How contenders and numbers are written in the tables and the chart."""

_SIDES = {
    "rollbeam": "Rollbeam",
    "rllib": "RLlib",
    "minari": "Minari",
    "beam": "WriteToParquet",
    "scope-rl": "SCOPE-RL",
}
_FLOORS = {
    "record": "Bare environment",
    "live": "Bare loop",
    "convert": "Bare copy",
    "startup": "Bare Python",
}


def label(part: str, name: str) -> str:
    side, _, variant = name.partition("/")
    title = _FLOORS.get(part, "Bare pyarrow") if side == "floor" else _SIDES[side]
    return f"{title}, {variant}" if variant else title


def in_order(names: list[str]) -> list[str]:
    sides = ["floor", *_SIDES]
    return sorted(names, key=lambda name: sides.index(name.partition("/")[0]))


def number(value: float) -> str:
    """Three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"
