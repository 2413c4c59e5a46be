"""Every example is taken from the Markdown, and is run and checked or else listed in not_run.py."""

import pytest

import tests.e2e.docs.pages.converting
import tests.e2e.docs.pages.datasets
import tests.e2e.docs.pages.evaluating
import tests.e2e.docs.pages.pipelines
import tests.e2e.docs.pages.tutorial  # noqa: F401
from tests.e2e.docs.expectations import CHECKS, SET_UPS
from tests.e2e.docs.manual import PAGES, all_examples, examples, parse, split
from tests.e2e.docs.not_run import NOT_RUN, UNDER_PEERS, is_listed, peer_example
from tests.support.cli import PROJECT


def to_run(page):
    return [
        each for each in examples(page) if each.kind not in ("synopsis", "signature") and not is_listed(each)
    ]


def run_and_check(scratch, example):
    try:
        checked = scratch.run(example)
        checks = [check for key, check in CHECKS.items() if example.matches(*key)]
        assert checked or checks, "nothing checks this: add a check under pages/, or list it in not_run.py"
        for check in checks:
            check(scratch)
    except Exception as error:
        error.add_note(f"In the example at {example}")
        raise


@pytest.mark.parametrize("page", [page for page in PAGES if to_run(page)])
def test_the_examples_work(page, scratch):
    if page in SET_UPS:
        SET_UPS[page](scratch)
    for example in to_run(page):
        run_and_check(scratch, example)


def test_each_set_up_check_and_listing_has_an_example():
    assert [page for page in SET_UPS if not to_run(page)] == []
    assert [key for key in CHECKS if not any(each.matches(*key) for each in to_run(key[0]))] == []
    assert [key for key in NOT_RUN if not any(each.matches(*key) for each in all_examples())] == []


@pytest.mark.parametrize("name", UNDER_PEERS)
def test_what_is_left_to_the_peers_is_taken_from_its_page_there(name):
    assert peer_example(name)
    assert any(
        f'peer_example("{name}")' in path.read_text() for path in PROJECT.glob("tests/e2e/peers/**/*.py")
    )


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("python", "print(1)", "nothing checks this"),
        ("", "Some output", "nothing checks this"),
        ("sh", "echo 1 > file", "nothing checks this"),
        ("sh", "some-tool --flag", "list it in not_run.py"),
        ("sh", "rollbeam inspect missing/", "missing"),
        ("", "61 * * * * rollbeam verify data", "61"),
    ],
)
def test_a_new_example_cannot_slip_through(language, text, complaint, scratch):
    (example,) = split("new.md", *parse(f"```{language}\n{text}\n```"))
    with pytest.raises(AssertionError, match=complaint):
        run_and_check(scratch, example)
