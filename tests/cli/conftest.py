from tests.autotune.conftest import cache, searches  # noqa: F401
