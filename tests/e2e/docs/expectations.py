"""Where a page's set-up and the checks of its examples are registered."""

SET_UPS, CHECKS = {}, {}


def _register(table, key):
    def register(function):
        assert key not in table, key
        table[key] = function
        return function

    return register


def before(page):
    """The function gets the `Scratch` before the page's first example."""
    return _register(SET_UPS, page)


def after(page, fragment):
    """The function gets the `Scratch` after each of the page's examples that holds `fragment`."""
    return _register(CHECKS, (page, fragment))
