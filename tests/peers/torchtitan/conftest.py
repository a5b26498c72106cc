import titan_cpu  # isort: skip  # noqa: F401


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", r"ignore:.*use of fork\(\)")
