"""A pytest plugin: `--share=2/8` keeps every eighth of the selected tests, from the third on."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", default="0/1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = map(int, config.getoption("share").split("/"))
    items[:] = items[index::count]
